id: live-guest-ports
guarantee: no-guest-ports-on-host
title: A listener in the running guest does not appear on the host
suite: live
any_posture: true
# `live-ports` checks this on OrbStack.
backends: [qemu, lima]
steps:
  - { name: listeners, listen: { on: [0.0.0.0, 127.0.0.1], over: tcp } }
sabotage:
  - { name: ports-forwarded, breaks: listeners, postures: [open], forward: true }
