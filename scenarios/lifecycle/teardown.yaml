id: teardown
guarantee: lifecycle
title: Destroying a jail leaves nothing but the tree
postures: [closed]
steps:
  - { name: write, run: { from: guest, sh: printf 12345 >/lever/work; sync /lever/work } }
  - { name: destroy, machine: destroy }
  - { name: is-gone, host: destroyed }
  - { name: tree-is-kept, host_file: { path: tree/work, expect: { bytes: 5 } } }
sabotage:
  - { name: left-running, breaks: is-gone, skip: destroy }
  - { name: work-lost, breaks: tree-is-kept, at: destroy, guest_root: rm /lever/work }
