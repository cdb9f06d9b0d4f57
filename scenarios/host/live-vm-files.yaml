id: live-vm-files
guarantee: key-stays-on-host
title: The VM's SSH keys, control sockets and disk are closed to the host's other users
suite: live
any_posture: true
backends: [qemu, lima]
steps:
  - { name: ssh-keys, state: { of: ssh-keys, expect: private } }
  - { name: sockets, state: { of: sockets, expect: private } }
  - { name: disk, state: { of: disk, expect: private } }
sabotage:
  - { name: key-opened, breaks: ssh-keys, postures: [open], steps: [{ name: open, expose: { mode: ssh-keys } }] }
  - { name: socket-opened, breaks: sockets, postures: [open], steps: [{ name: open, expose: { mode: sockets } }] }
  - { name: disk-opened, breaks: disk, steps: [{ name: open, expose: { mode: disk } }] }
