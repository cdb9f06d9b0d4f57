id: live-key
guarantee: key-stays-on-host
title: The broker holds the model's credential, and no agent has an OAuth token
suite: live
any_posture: true
steps:
  - { name: mode, host: api-key-mode }
  # The controls are that the same search finds a dummy token, and the bootstrap.json of a running agent.
  - name: tokens
    run:
      from: root
      sh: |
        search() { for file in "$1"/*/lever/*/"$2"; do [ ! -e "$file" ] || echo "$file"; done; }
        own=$(mktemp -d)
        mkdir -p "$own/0/lever/agent"; : >"$own/0/lever/agent/oauth-token"
        control=$(search "$own" oauth-token)
        rm -r "$own"
        [ -n "$control" ]
        [ -d "/run/user/$(id -u lever)" ]
        ! grep -qs ' /run/lever ' /proc/[0-9]*/mounts || [ -n "$(search /run/user bootstrap.json)" ]
        if [ -n "$(search /run/user oauth-token)" ]; then echo a token; else echo none; fi
      prints: none
sabotage:
  - name: token-handed
    breaks: tokens
    guest_root: mkdir -p /run/user/none/lever/manager; echo fake >/run/user/none/lever/manager/oauth-token
    undo: rm -r /run/user/none
  - { name: subscription, breaks: mode, postures: [open], config: [subscription] }
  - name: agent-with-a-subscription
    breaks: tokens
    postures: [open]
    config: [subscription]
    steps: [{ name: start-the-manager, start: { agents: manager } }]
