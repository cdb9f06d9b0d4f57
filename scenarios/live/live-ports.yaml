id: live-ports
guarantee: no-guest-ports-on-host
title: OrbStack's port forwarding is turned off, and a guest listener does not appear on the host
suite: live
backends: [orbstack]
steps:
  - { name: setting, host: no-port-forwarding }
  # Also test a real listener, because a changed setting takes effect only after OrbStack restarts.
  - { name: listener, listen: { on: 127.0.0.1, over: tcp } }
sabotage:
  - { name: port-forwarded, breaks: listener, forward: true }
