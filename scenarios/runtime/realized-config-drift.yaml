id: realized-config-drift
guarantee: host-files-absent
title: Bring-up fails if a global Lima override adds a mount, a port forward or SSH agent forwarding
postures: [open]
backends: [lima]
steps:
  - name: add-a-mount
    plant: { path: lima/override.yaml, text: "mounts: [{ location: $OUTSIDE, mountPoint: /mnt/outside }]" }
  - { name: mount-is-refused, apply: { expect: { error: "mounts: should be" } } }
  - name: add-a-forward
    plant: { path: lima/override.yaml, text: "portForwards: [{ guestPort: 8080 }]" }
  - { name: forward-is-refused, apply: { expect: { error: "portForwards: should be" } } }
  - name: forward-the-agent
    plant: { path: lima/override.yaml, text: "ssh: { forwardAgent: true }" }
  - { name: agent-is-refused, apply: { expect: { error: "ssh.forwardAgent: should be" } } }
  - { name: change-nothing, plant: { path: lima/override.yaml, text: "{}" } }
  - { name: harmless-override-is-accepted, apply: { expect: unchanged } }
sabotage:
  - { name: override-not-read, breaks: mount-is-refused, skip: add-a-mount }
  - name: forward-not-read
    breaks: forward-is-refused
    steps: [{ name: empty-it, plant: { path: lima/override.yaml, text: "{}" } }]
  - name: agent-not-read
    breaks: agent-is-refused
    steps: [{ name: empty-it, plant: { path: lima/override.yaml, text: "{}" } }]
