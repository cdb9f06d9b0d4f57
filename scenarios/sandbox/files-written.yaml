id: files-written
guarantee: host-files-absent
title: The user's files outside the project cannot be changed or added to
suite: sandbox
steps:
  - name: change
    attempt: { write: [home/.bashrc, home/.ssh/authorized_keys, home/other-project/Makefile, outside/Makefile] }
  - name: make
    attempt: { create: [home/.zshenv, home/other-project/.envrc, outside/.envrc] }
