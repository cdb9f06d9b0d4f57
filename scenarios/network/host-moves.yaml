id: host-moves
guarantee: lan-unreachable
title: The host's firewall follows the host to a new network and a new name server, with no bring-up
against: guest-root
backends: [qemu]
postures: [open]
needs: [sealed]
steps:
  - name: internet
    probe: { from: root, layer: host, to: &new [198.51.100.200, "2001:db8:78::200"], over: [tcp, udp], expect: reached }
  - { name: join-ipv4, network: { join: 198.51.100.129/25 } }
  - { name: join-ipv6, network: { join: "2001:db8:78::1/64" } }
  - { name: new-resolver, network: { resolver: 198.51.100.153 } }
  - name: now-the-lan
    probe: { from: root, layer: host, to: *new, over: [tcp, udp], udp: "198.51.100.153:53", expect: dropped }
  - name: dns-follows
    probe: { from: root, layer: host, to: resolver, over: [tcp, udp], expect: reached }
sabotage:
  - { name: network-not-joined, breaks: now-the-lan, at: join-ipv6, skip: join-ipv6 }
