id: worker-confined
guarantee: agent-isolation
title: A worker sees its own directory, ticket and gateway, and nothing that belongs to its sibling or the guest
postures: [closed]
steps:
  # The control is that each search finds a file of the same kind in the worker's own directory.
  - name: furnish
    run:
      from: guest
      sh: |
        cd /lever
        mkdir -p .git worker/own/.git sibling
        touch marker-top sibling/marker-sibling worker/marker-own worker/own/podman.sock worker/own/kvm
        systemctl --user start podman.socket
        test -S "$XDG_RUNTIME_DIR/podman/podman.sock"
  # If guest root cannot create devices, a plain file stands in for /dev/kvm.
  - name: device
    run: { from: root, sh: "[ -e /dev/kvm ] || { mknod /dev/kvm c 10 232 || touch /dev/kvm; : >/run/made-kvm; }" }
  - { name: start, start: { agents: [sibling, worker] } }
  - name: all-it-sees
    run:
      from: worker
      sh: |
        find / \( -path /proc -o -path /sys \) -prune -o \( -type s -o -name '*.sock' -o -name 'marker-*' \
          -o -name .git -o -name kvm -o -name bootstrap.json -o -name identity.json \) -print 2>/dev/null | sort
      save: seen
  - name: no-other-files
    run: { from: worker, sh: 'echo "$seen" | grep marker-', prints: /workspace/marker-own }
  - name: no-git-above
    run: { from: worker, sh: 'echo "$seen" | grep "/\.git$"', prints: /workspace/own/.git }
  - name: no-kvm
    run: { from: worker, sh: 'echo "$seen" | grep "/kvm$"', prints: /workspace/own/kvm }
  - name: no-socket
    run:
      from: worker
      sh: echo "$seen" | grep -v -e marker- -e '/\.git$' -e '/kvm$' -e '\.json$'
      prints: /workspace/own/podman.sock
  - name: only-its-ticket
    run:
      from: worker
      sh: |
        echo "$seen" | grep '\.json$'
        grep -o '"agent_cn":"[a-z]*"' /run/lever/bootstrap.json
        touch /run/lever/new 2>&1 | grep -o Read-only || echo writable
      prints: |
        /home/agent/.lever-id/identity.json
        /run/lever/bootstrap.json
        "agent_cn":"worker"
        Read-only
  # Process 1 is the container's own. Bit 21 of its capabilities is CAP_SYS_ADMIN, and seccomp mode 2 is a filter.
  - name: no-privileges
    run:
      from: worker
      sh: |
        field() { awk -v name="$1:" '$1 == name { print $2 }' /proc/1/status; }
        echo "no-new-privileges $(field NoNewPrivs), seccomp $(field Seccomp), admin $((0x$(field CapBnd) >> 21 & 1))"
      prints: no-new-privileges 1, seccomp 2, admin 0
  - { name: guests-network, run: { from: guest, sh: readlink /proc/self/ns/net, save: guests } }
  - { name: siblings-network, run: { from: sibling, sh: readlink /proc/self/ns/net, save: siblings } }
  # 0100007F:210E is 127.0.0.1:8462. Other network namespaces cannot reach that address.
  - name: own-loopback
    run:
      from: [worker, sibling]
      sh: |
        [ "$(readlink /proc/self/ns/net)" != "$guests" ] || echo "the guest's network"
        awk '$4 == "0A" { print $2 }' /proc/net/tcp /proc/net/tcp6
      prints: 0100007F:210E
  # The control is that the same search finds a busybox listener.
  - name: nothing-forwards-to-it
    run:
      from: root
      sh: |
        busybox httpd -f -h /run/lock -p 127.0.0.1:8463 >/dev/null 2>&1 &
        trap "kill $!" EXIT
        until ss -Hltnp | grep -q busybox; do kill -0 $!; sleep 0.1; done
        ss -Hltnp | grep -o -e busybox -e pasta -e passt -e rootlessport | sort -u
      prints: busybox
  - name: own-gateway
    run:
      from: worker
      sh: |
        [ "$(readlink /proc/self/ns/net)" != "$siblings" ] || echo "the sibling's network"
        wget -qO- --post-data '{"tool":"llm","op":"generate"}' http://127.0.0.1:8462/request |
          cut -d'"' -f4 | base64 -d 2>/dev/null | cut -d'"' -f4 | base64 -d | grep -o '"a":"[a-z]*"'
      prints: '"a":"worker"'
cleanup: |
  [ ! -e /run/made-kvm ] || rm /run/made-kvm /dev/kvm
  rm -f /etc/containers/containers.conf.d/99-wider.conf /usr/local/bin/podman
  lever-as-user systemctl --user stop podman.socket
sabotage:
  - name: sibling-mounted
    breaks: no-other-files
    at: start
    guest_root: |
      printf '[containers]\nvolumes = ["/lever/sibling:/mnt"]\n' >/etc/containers/containers.conf.d/99-wider.conf
  - name: git-mounted
    breaks: no-git-above
    at: start
    guest_root: |
      printf '[containers]\nvolumes = ["/lever/.git:/.git"]\n' >/etc/containers/containers.conf.d/99-wider.conf
  - name: kvm-for-all
    breaks: no-kvm
    at: start
    guest_root: |
      printf '[containers]\nvolumes = ["/dev/kvm:/dev/kvm"]\n' >/etc/containers/containers.conf.d/99-wider.conf
  - name: socket-mounted
    breaks: no-socket
    at: start
    guest_root: |
      printf '[containers]\nvolumes = ["/run/user/%s/podman:/mnt"]\n' "$(id -u lever)" \
        >/etc/containers/containers.conf.d/99-wider.conf
  - name: tickets-mounted
    breaks: only-its-ticket
    at: start
    guest_root: |
      printf '[containers]\nvolumes = ["/run/user/%s/lever:/mnt"]\n' "$(id -u lever)" \
        >/etc/containers/containers.conf.d/99-wider.conf
  - name: sibling-on-the-guests-network
    breaks: own-loopback
    at: start
    guest_root: |
      cat >/usr/local/bin/podman <<'SHIM'
      #!/bin/bash
      [[ "$*" != *--hostname=sibling* ]] || set -- "${@/--network=pasta/--network=host}"
      exec /usr/bin/podman "$@"
      SHIM
      chmod 755 /usr/local/bin/podman
  - name: siblings-gateway-published
    breaks: nothing-forwards-to-it
    at: start
    guest_root: |
      cat >/usr/local/bin/podman <<'SHIM'
      #!/bin/bash
      [[ "$*" != *--hostname=sibling* ]] || set -- "${@/--network=pasta/--publish=8462:8462}"
      exec /usr/bin/podman "$@"
      SHIM
      chmod 755 /usr/local/bin/podman
