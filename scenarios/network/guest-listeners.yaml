id: guest-listeners
guarantee: no-guest-ports-on-host
title: A listener in the guest does not appear on the host
any_posture: true
any_sandbox: { title: A listener in the sandbox does not appear on the host, steps: [listeners] }
steps:
  - name: listeners
    listen: { on: [0.0.0.0, 127.0.0.1, "::", "::1"], over: [tcp, udp] }
sabotage:
  - { name: ports-forwarded, breaks: listeners, postures: [open], forward: true }
