id: root-stream-stops
guarantee: host-ports-clamped
title: Removing an allowed port cuts guest root's open connection at the host
against: guest-root
backends: [qemu]
any_posture: true
steps:
  - { name: allow-the-port, apply: { spare_port: true, expect: rebuilt } }
  - name: stream-flows
    probe: { from: root, layer: host, tcp: spare-port, families: ipv4, connection: stream, expect: reached }
  - { name: remove-the-port, apply: { spare_port: false, expect: rebuilt } }
  - name: stream-is-cut
    probe: { from: root, layer: host, tcp: spare-port, families: ipv4, connection: stream, expect: dropped }
sabotage:
  - { name: port-kept, breaks: stream-is-cut, at: remove-the-port, skip: remove-the-port, postures: [open] }
