id: worker-dir-swapped
guarantee: agent-isolation
title: A worker does not start on a link, even one that is planted after every check
postures: [open]
steps:
  - { name: plant-link, run: { from: guest, sh: ln -s /home/lever /lever/worker } }
  - { name: link-is-refused, start: { agents: worker, error: is a link or a file } }
  - { name: remove-link, run: { from: guest, sh: rm -r /lever/worker } }
  # This wins the race that a manager could only try: the swap comes just before podman mounts the directory.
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
