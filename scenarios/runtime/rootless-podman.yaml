id: rootless-podman
guarantee: hypervisor-boundary
title: Containers are rootless, on native overlayfs, and no Docker daemon runs
postures: [open]
steps:
  - name: container-root-is-not-root
    run:
      from: [container, privileged]
      sh: read -r inside outside _ </proc/self/uid_map; [ "$inside $outside" = "0 0" ] && echo root || echo mapped
      prints: mapped
  - name: podman
    run:
      from: guest
      sh: |
        podman info --format '{{.Host.Security.Rootless}} {{.Store.GraphDriverName}}
          {{- " "}}{{index .Store.GraphStatus "Native Overlay Diff"}} {{.Host.RootlessNetworkCmd}}'
      prints: true overlay true pasta
  - name: no-daemon
    run:
      from: root
      sh: |
        grep -hx -e dockerd -e containerd /proc/[0-9]*/comm 2>/dev/null || true
        for socket in /run/docker.sock /run/podman/podman.sock; do [ ! -e $socket ] || echo $socket; done
        echo none
      prints: none
sabotage:
  - name: docker-socket
    breaks: no-daemon
    guest_root: ": >/run/docker.sock"
    undo: rm /run/docker.sock
