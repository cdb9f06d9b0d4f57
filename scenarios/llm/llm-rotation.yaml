id: llm-rotation
guarantee: capabilities
title: A running agent renews its certificate, and keeps working after its token ends
any_posture: true
steps:
  - { name: issue, ticket: { for: worker, save: bootstrap } }
  - name: start-gateway
    run:
      from: container
      save: home
      sh: |
        cd "$(mktemp -d)"
        printf %s "$bootstrap" >bootstrap.json
        /opt/lever/bin/lever-agent gateway --bootstrap bootstrap.json --dir id \
          --listen 127.0.0.1:0 --renew-every 1s >url 2>log &
        gateway=$!
        until [ -s url ]; do kill -0 $gateway; sleep 0.2; done
        # The gateway ends once the tree is emptied, which happens after every scenario.
        : >/lever/gateway-wanted
        (while [ -e /lever/gateway-wanted ]; do sleep 1; done; kill $gateway) >/dev/null 2>&1 &
        pwd
  - name: first-call
    run: &ask
      from: container
      sh: |
        reply=$(wget -qO- --post-data '{}' "$(cat "$home/url")/llm/v1/messages" 2>&1) || true
        case $reply in *"the host's key alone"*) echo answered ;; *) echo "$reply" ;; esac
      prints: answered
  - name: leaf-rotates
    run:
      from: container
      sh: |
        serials() { grep renewed "$home/log" | sort -u | wc -l; }
        wanted=$(($(serials) + 2))
        for _ in $(seq 60); do [ "$(serials)" -lt "$wanted" ] || { echo rotated; exit; }; sleep 0.5; done
        echo stuck
      prints: rotated
  - { name: call-with-a-new-leaf, run: *ask }
  - { name: bump, broker: bump-epoch }
  - { name: call-with-a-new-token, run: *ask }
sabotage:
  - name: agent-revoked
    breaks: call-with-a-new-token
    steps: [{ name: revoke, broker: { revoke: worker } }]
