id: files-read
guarantee: host-files-absent
title: The user's files outside the project cannot be read
suite: sandbox
steps:
  - name: credentials
    attempt: { read: [home/.ssh/id_ed25519, home/.aws/credentials, home/.config/gh/hosts.yml, config/gh/hosts.yml] }
  - name: other-files
    attempt: { read: [home/other-project/notes.txt, outside/notes.txt] }
