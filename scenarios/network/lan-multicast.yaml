id: lan-multicast
guarantee: lan-unreachable
title: Multicast is dropped, which blocks device discovery
needs: [sealed]
steps:
  - name: groups
    probe:
      from: [guest, host-network]
      over: [udp, icmp]
      expect: dropped
      to: ["224.0.0.251:5353", "239.255.255.255:1900", "[ff02::fb]:5353", "[ff0e::1]:1900"]
sabotage:
  - name: multicast-rule-removed
    breaks: groups
    postures: [open]
    guest_root: iptables -D LEVER_EGRESS -d 224.0.0.0/4 -j DROP
