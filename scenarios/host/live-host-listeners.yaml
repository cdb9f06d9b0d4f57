id: live-host-listeners
guarantee: no-guest-ports-on-host
title: The jail's processes listen only on the host's loopback, and only on the ports that they need
suite: live
any_posture: true
backends: [qemu, lima]
steps:
  - name: vm-on-loopback
    process: { of: [qemu, file-server, network, lima-agent, ssh], expect: loopback-only }
  - { name: broker-on-loopback, process: { of: broker, expect: loopback-only } }
  - { name: tools-on-loopback, process: { of: tools, expect: loopback-only } }
  # The tools are left out, because a user's tool may need more ports on loopback.
  - name: nothing-else
    process: { of: [qemu, file-server, network, lima-agent, ssh, broker], expect: no-other-listener }
sabotage:
  - name: tcp-forwarded-from-the-lan
    breaks: vm-on-loopback
    postures: [open]
    needs: [sealed]
    steps: [{ name: forward, expose: { forward-on-lan: tcp } }]
  - name: udp-forwarded-from-the-lan
    breaks: vm-on-loopback
    postures: [open]
    needs: [sealed]
    steps: [{ name: forward, expose: { forward-on-lan: udp } }]
  - name: second-forward
    breaks: nothing-else
    steps: [{ name: forward, expose: { forward-on-loopback: tcp } }]
