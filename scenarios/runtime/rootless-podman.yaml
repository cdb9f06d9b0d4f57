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
  - name: other-network
    breaks: podman
    guest_root: |
      printf '[network]\ndefault_rootless_network_cmd = "slirp4netns"\n' >/etc/containers/containers.conf.d/99-other.conf
    undo: rm /etc/containers/containers.conf.d/99-other.conf
  # A sabotage cannot change a container's user map, so it shows the map of a rootful container in its place.
  - name: rootful-map-shown
    breaks: container-root-is-not-root
    steps:
      - { name: name-the-container, run: { from: container, sh: readlink /proc/self/ns/mnt, save: namespace } }
      - name: cover-its-proc
        tamper: |
          find /proc/[0-9]*/ns/mnt -lname "mnt:?$(echo "$namespace" | tr -dc 0-9)?" | cut -d/ -f3 | sort -n |
            head -n 1 >/run/covered
          nsenter --mount --target "$(cat /run/covered)" /bin/sh -ec \
            'mount -t tmpfs none /proc; mkdir /proc/self; echo 0 0 4294967295 >/proc/self/uid_map'
    undo: nsenter --mount --target "$(cat /run/covered)" /bin/umount /proc; rm /run/covered
