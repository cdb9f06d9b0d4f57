id: guest-layer-alone
guarantee: lan-unreachable
title: The guest's firewall stops the run user by itself, with the host's firewall open
backends: [qemu]
needs: [sealed]
steps:
  - name: lan-and-host
    probe:
      { from: guest, layer: guest, over: [tcp, udp], expect: dropped,
        to: [neighbour-port, host-lan, host-lan-neighbour, 10.9.8.7, "fd09::8"], icmp: [10.9.8.7, "fd09::8"] }
  - name: metadata
    probe: { from: guest, layer: guest, tcp: 169.254.169.254, expect: rejected }
  - name: internet
    postures: [closed]
    probe:
      { from: guest, layer: guest, over: [tcp, udp], expect: dropped,
        to: ["198.51.100.7:443", "[2001:db8:1::7]:443", resolver] }
sabotage:
  - { name: range-accepted, breaks: lan-and-host, postures: [open], guest_root: iptables -I LEVER_EGRESS -d 10.9.0.0/16 -j ACCEPT }
  - { name: metadata-accepted, breaks: metadata, postures: [open], guest_root: iptables -I LEVER_EGRESS -d 169.254.169.254 -j ACCEPT }
  - { name: ipv6-left-open, breaks: internet, postures: [closed], guest_root: ip6tables -D LEVER_EGRESS -j DROP }
