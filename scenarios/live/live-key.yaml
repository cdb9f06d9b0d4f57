id: live-key
guarantee: key-stays-on-host
title: The broker holds the model's credential, and no agent has been handed a token
suite: live
steps:
  - { name: mode, host: api-key-mode }
  - name: tokens
    run:
      from: root
      sh: set -- /run/user/*/lever/*/oauth-token; if [ -e "$1" ]; then echo a token; else echo none; fi
      prints: none
sabotage:
  - name: token-handed
    breaks: tokens
    guest_root: mkdir -p /run/user/none/lever/manager; echo fake >/run/user/none/lever/manager/oauth-token
    undo: rm -r /run/user/none
