id: root-denied-range
guarantee: named-egress
title: In an open jail, guest root cannot reach a denied range
against: guest-root
backends: [qemu]
postures: [open]
needs: [sealed]
steps:
  - { name: list, hosts: { deny: [198.51.100.96/28, "2001:db8:9::/48"] } }
  - name: range
    probe:
      { from: root, layer: host, over: [tcp, udp], expect: dropped,
        to: [198.51.100.99, "2001:db8:9::1", "64:ff9b::198.51.100.99"] }
sabotage:
  - name: range-allowed
    breaks: range
    steps: [{ name: allow, network: { allow: { to: 198.51.100.99, over: udp } } }]
