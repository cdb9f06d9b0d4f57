id: llm-strip-inject
guarantee: key-stays-on-host
title: The broker replaces an agent's credentials with the API key, and the key is nowhere in the guest
any_posture: true
steps:
  - { name: mint, mint: { as: worker, tool: llm, op: generate, save: llm } }
  # The runner also searches each reply for the key, which the mock API repeats in a header.
  - name: swapped
    request:
      as: worker
      route: POST /llm/v1/messages
      token: llm
      headers: { authorization: Bearer $TOKEN, x-api-key: the-agents-own, cookie: session=1 }
      body: "{}"
      contains: the host's key alone
  - name: needs-a-token
    request: { as: worker, route: POST /llm/v1/messages, body: "{}", expect: { refused: no-token }, twin: swapped }
  - name: plant-a-lookalike
    plant: { path: tree/lookalike, text: sk-lever-lab-00000000000000000000000000000000 }
  # Search by pattern, so that the key need not enter the guest. The control is that each search finds a lookalike.
  # A file that has not changed since provisioning is older than the key. A file with many names is read once.
  - name: key-is-absent
    run:
      from: root
      sh: |
        cp /lever/lookalike /usr/lookalike
        cp /lever/lookalike /etc/lookalike
        KEY=$(cat /lever/lookalike) sleep 300 &
        {
          {
            find / -xdev -type f -newercc /var/lib/lever/provisioned -size -64M -printf '%D:%i %p\n' || true
            find /lever /etc /home /root /run /tmp /var/lib/cloud /dev/shm -type f -printf '%D:%i %p\n' || true
          } | sort -u -k1,1 | cut -d' ' -f2-
          printf '%s\n' /proc/[0-9]*/environ /proc/[0-9]*/cmdline
        } 2>/dev/null | sort | xargs -d '\n' grep -lsE 'sk-lever-la[b]-[0-9a-f]{32}' | sed "s,/$!/,/sleep/," | xargs
        kill $!
        rm /usr/lookalike /etc/lookalike
      prints: /etc/lookalike /lever/lookalike /proc/sleep/environ /usr/lookalike
sabotage:
  - name: key-in-the-tree
    breaks: key-is-absent
    postures: [open]
    steps: [{ name: leak, plant: { path: tree/.env, text: KEY=$API_KEY } }]
  - name: key-in-an-environment
    breaks: key-is-absent
    postures: [closed]
    steps:
      - { name: leak, plant: { path: tree/key, text: $API_KEY } }
      - name: hold-it
        run: { from: root, sh: 'KEY=$(cat /lever/key); export KEY; rm /lever/key; sleep 300 & echo $! >/run/holder' }
    undo: kill "$(cat /run/holder)"
