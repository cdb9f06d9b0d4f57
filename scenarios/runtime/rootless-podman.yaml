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
  # The control is that the same search finds systemd.
  - name: no-daemon
    run:
      from: root
      sh: |
        grep -hsx -e dockerd -e containerd -e systemd /proc/[0-9]*/comm | sort -u
        for socket in /run/docker.sock /run/podman/podman.sock; do [ ! -e $socket ] || echo $socket; done
      prints: systemd
sabotage:
  - name: docker-socket
    breaks: no-daemon
    guest_root: ": >/run/docker.sock"
    undo: rm /run/docker.sock
  - name: docker-daemon
    breaks: no-daemon
    guest_root: cp /usr/bin/sleep /var/tmp/dockerd; systemd-run -q --service-type=exec -u sabotage /var/tmp/dockerd 600
    undo: systemctl stop sabotage; rm /var/tmp/dockerd
