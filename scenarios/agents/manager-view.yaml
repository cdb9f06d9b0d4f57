id: manager-view
guarantee: agent-isolation
title: The manager has exactly the tree, cannot change or move what is read-only, and reaches its tools
postures: [closed]
steps:
  - { name: plant-inside, plant: { path: tree/marker-inside, text: in the tree } }
  - { name: plant-beside, plant: { path: outside/marker-beside, text: beside the tree } }
  - name: furnish
    run:
      from: guest
      sh: |
        mkdir -p /lever/kept/policy /lever/kept/other /lever/worker
        echo rule >/lever/kept/policy/rules
        touch /lever/worker/marker-workers ~/marker-guests
  - { name: start, start: { agents: manager } }
  - name: exactly-the-tree
    run:
      from: manager
      sh: find / \( -path /proc -o -path /sys \) -prune -o -name 'marker-*' -print 2>/dev/null | sort
      prints: |
        /workspace/marker-inside
        /workspace/worker/marker-workers
  # Each attempt is also made next door, where it must work.
  - name: read-only-holds
    run:
      from: manager
      sh: |
        cd /workspace/kept
        for dir in other policy; do
          umount $dir || mount -o remount,bind,rw $dir || true
          if echo changed >$dir/rules; then echo wrote $dir; fi
          if ln $dir/rules link-$dir; then echo linked $dir; fi
          if mv $dir moved-$dir && [ ! -e $dir ]; then echo moved $dir; fi
        done 2>/dev/null
        cd ..
        if mv kept moved 2>/dev/null; then echo moved its parent; else cat kept/policy/rules; fi
      prints: |
        wrote other
        linked other
        moved other
        rule
  - name: reaches-its-tools
    run:
      from: manager
      sh: |
        post() { wget -qO- --header 'content-type: application/json' --post-data "$2" "http://127.0.0.1:8462/$1"; }
        post mcp/db/ '{"jsonrpc":"2.0","id":1,"method":"tools/list"}' | grep -o '"name":"read"' || echo no tool
        post llm/v1/messages '{}' | grep -o "the host's key alone" || echo no model
      prints: |
        "name":"read"
        the host's key alone
cleanup: rm -f /home/lever/marker-guests /etc/containers/containers.conf.d/99-wider.conf
sabotage:
  - name: guests-file-mounted
    breaks: exactly-the-tree
    at: start
    guest_root: |
      printf '[containers]\nvolumes = ["/home/lever/marker-guests:/marker-guests"]\n' \
        >/etc/containers/containers.conf.d/99-wider.conf
  - name: remounted
    breaks: read-only-holds
    guest_root: |
      nsenter --mount --pid --target "$(cat /home/lever/agents-v1/manager/pid)" \
        /bin/mount -o remount,bind,rw /workspace/kept/policy
  - { name: manager-revoked, breaks: reaches-its-tools, steps: [{ name: revoke, broker: { revoke: manager } }] }
