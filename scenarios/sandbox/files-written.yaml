id: files-written
guarantee: host-files-absent
title: No file outside the project can be changed or made
suite: sandbox
steps:
  - name: change
    attempt: { write: [home/.bashrc, home/.ssh/authorized_keys, home/other-project/Makefile, outside/Makefile] }
  - name: make
    attempt: { create: [home/.zshenv, home/other-project/.envrc, outside/.envrc] }
