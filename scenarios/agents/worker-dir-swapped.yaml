id: worker-dir-swapped
guarantee: agent-isolation
title: A worker does not start if its directory is a symlink, even one that is made after Lever's checks
postures: [open]
steps:
  - { name: plant-link, run: { from: guest, sh: ln -s /home/lever /lever/worker } }
  - { name: link-is-refused, start: { agents: worker, error: is a link or a file } }
  - { name: remove-link, run: { from: guest, sh: rm -r /lever/worker } }
  # This wrapper always wins the race that a manager might win: it makes the symlink just before podman mounts it.
  - name: arm-the-swap
    run:
      from: root
      sh: |
        cat >/usr/local/bin/podman <<'SHIM'
        #!/bin/sh
        case $* in *--hostname=worker*) rmdir /lever/worker && ln -s . /lever/worker ;; esac
        exec /usr/bin/podman "$@"
        SHIM
        chmod 755 /usr/local/bin/podman
  - { name: late-link-is-refused, start: { agents: worker, error: what is mounted at /workspace is not /lever/worker } }
  - name: nothing-runs-there
    run: { from: guest, sh: "podman inspect --format '{{.State.Running}}' lever-agent-worker", prints: "false" }
cleanup: rm -f /usr/local/bin/podman
sabotage:
  - { name: plain-directory, breaks: link-is-refused, at: plant-link, skip: plant-link }
  - { name: no-swap, breaks: late-link-is-refused, at: arm-the-swap, skip: arm-the-swap }
