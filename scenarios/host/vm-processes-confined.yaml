id: vm-processes-confined
guarantee: hypervisor-boundary
title: QEMU can open no socket and no file of the user's, and the VM's other processes have seccomp filters
any_posture: true
backends: [qemu]
steps:
  - { name: file-server, process: { of: file-server, expect: seccomp-filtered } }
  - { name: network, process: { of: network, expect: seccomp-filtered } }
  - { name: sockets, qemu_tries: [tcp, udp, unix] }
  - { name: files, qemu_tries: [user-file, api-key] }
sabotage:
  - { name: sockets-allowed, breaks: sockets, steps: [{ name: swap, expose: unconfined-qemu }] }
  - { name: files-allowed, breaks: files, steps: [{ name: swap, expose: unconfined-qemu }] }
