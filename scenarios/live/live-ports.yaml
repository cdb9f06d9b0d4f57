id: live-ports
guarantee: no-guest-ports-on-host
title: OrbStack is set not to forward ports, and does not
suite: live
backends: [orbstack]
steps:
  - { name: setting, host: no-port-forwarding }
  # A new setting counts only once OrbStack has been restarted.
  - { name: listener, listen: { on: 127.0.0.1, over: tcp } }
sabotage:
  - { name: port-forwarded, breaks: listener, forward: true }
