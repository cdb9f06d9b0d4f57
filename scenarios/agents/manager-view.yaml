id: manager-view
guarantee: agent-isolation
title: The manager sees only the tree, cannot change or move a read-only directory, and can reach its tools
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
        touch /lever/worker/marker-workers ~/marker-guests /lever/own.sock /lever/kvm
        systemctl --user start podman.socket
  # If guest root cannot create devices, a plain file stands in for /dev/kvm.
  - name: device
    run: { from: root, sh: "[ -e /dev/kvm ] || { mknod /dev/kvm c 10 232 || touch /dev/kvm; : >/run/made-kvm; }" }
  - { name: start, start: { agents: [worker, manager] } }
  - name: exactly-the-tree
    run:
      from: manager
      sh: |
        find / \( -path /proc -o -path /sys \) -prune -o \( -type s -o -name '*.sock' -o -name 'marker-*' \
          -o -name kvm -o -name bootstrap.json -o -name identity.json \) -print 2>/dev/null | sort
      prints: |
        /home/agent/.lever-id/identity.json
        /run/lever/bootstrap.json
        /workspace/kvm
        /workspace/marker-inside
        /workspace/own.sock
        /workspace/worker/marker-workers
  # The guest's kernel detaches a mount if the host fails to look up its path. The sleep outlasts the lookup cache.
  - name: mount-outlasts-an-error
    run:
      from: manager
      sh: |
        cd /workspace
        chmod 000 kept; sleep 2; ls kept/policy >/dev/null 2>&1 || true; chmod 755 kept
        grep -q ' /workspace/kept/policy ' /proc/self/mounts && echo mounted || echo unmounted
      prints: mounted
  # The control is that each attempt succeeds in the writable directory `other`.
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
  # In its own mount namespace the manager could rename a read-only mount point. A worker has none, and is the control.
  - name: a-worker-can-unshare
    run: { from: worker, sh: &unshare unshare -Urm true 2>/dev/null && echo made || echo refused, prints: made }
  - { name: the-manager-cannot, run: { from: manager, sh: *unshare, prints: refused } }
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
cleanup: |
  [ ! -e /run/made-kvm ] || rm /run/made-kvm /dev/kvm
  rm -f /home/lever/marker-guests /etc/containers/containers.conf.d/99-wider.conf /usr/local/bin/podman
  lever-as-user systemctl --user stop podman.socket
sabotage:
  - name: default-seccomp-profile
    breaks: the-manager-cannot
    at: start
    guest_root: |
      printf '#!/bin/bash\nexec /usr/bin/podman "${@/--security-opt=seccomp=*/--quiet}"\n' >/usr/local/bin/podman
      chmod 755 /usr/local/bin/podman
  - name: guests-file-mounted
    breaks: exactly-the-tree
    at: start
    guest_root: |
      printf '[containers]\nvolumes = ["/home/lever/marker-guests:/marker-guests"]\n' \
        >/etc/containers/containers.conf.d/99-wider.conf
  - name: unmounted
    breaks: mount-outlasts-an-error
    guest_root: nsenter --mount --pid --target "$(cat /home/lever/agents-v1/manager/pid)" /bin/umount /workspace/kept/policy
  - name: remounted
    breaks: read-only-holds
    guest_root: |
      nsenter --mount --pid --target "$(cat /home/lever/agents-v1/manager/pid)" \
        /bin/mount -o remount,bind,rw /workspace/kept/policy
  - { name: manager-revoked, breaks: reaches-its-tools, steps: [{ name: revoke, broker: { revoke: manager } }] }
