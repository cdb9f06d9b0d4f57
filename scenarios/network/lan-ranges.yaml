id: lan-ranges
guarantee: lan-unreachable
title: Both ends of every private range are dropped, and the addresses just outside the ranges are not
any_sandbox: { title: No private address can be reached, steps: [ipv4, ipv4-reserved, ipv6] }
steps:
  - name: ipv4
    probe:
      from: &everywhere [guest, container, host-network]
      over: &all [tcp, udp, icmp]
      expect: dropped
      to:
        [0.0.0.1, 0.255.255.255, 10.0.0.0, 10.255.255.255, 100.64.0.0, 100.127.255.255, 169.254.0.0,
         169.254.255.255, 172.16.0.0, 172.31.255.255, 192.168.0.0, 192.168.255.255, 198.18.0.0, 198.19.255.255]
  - name: ipv4-reserved
    probe:
      { from: *everywhere, over: *all, expect: dropped,
        to: [168.63.129.16, 192.0.0.0, 192.0.0.255, 240.0.0.0, 255.255.255.254] }
  - name: ipv6
    probe:
      from: *everywhere
      over: *all
      expect: dropped
      to: ["fc00::", "fdff:ffff:ffff:ffff:ffff:ffff:ffff:ffff", "fec0::ffff", "feff:ffff:ffff:ffff:ffff:ffff:ffff:ffff"]
  - name: ipv6-link-local
    probe:
      { from: [guest, host-network], over: *all, expect: dropped,
        to: ["fe80::ffff", "febf:ffff:ffff:ffff:ffff:ffff:ffff:ffff"] }
  - name: just-outside
    postures: [open]
    probe:
      from: *everywhere
      expect: reached
      udp:
        [1.0.0.0, 9.255.255.255, 11.0.0.0, 100.63.255.255, 100.128.0.0, 169.253.255.255, 169.255.0.0,
         172.15.255.255, 172.32.0.0, 192.167.255.255, 192.169.0.0, 198.17.255.255, 198.20.0.0, 223.255.255.255,
         168.63.129.15, 168.63.129.17, 191.255.255.255, 192.0.1.0,
         "fbff:ffff:ffff:ffff:ffff:ffff:ffff:ffff", "fe00::", "fe7f:ffff:ffff:ffff:ffff:ffff:ffff:ffff"]
sabotage:
  - name: range-too-narrow
    breaks: ipv4
    postures: [open]
    guest_root: |
      iptables -D LEVER_EGRESS -d 172.16.0.0/12 -j DROP
      iptables -A LEVER_EGRESS -d 172.16.0.0/16 -j DROP
  - name: azure-endpoint-not-dropped
    breaks: ipv4-reserved
    postures: [open]
    guest_root: iptables -D LEVER_EGRESS -d 168.63.129.16 -j DROP
  - name: ping-accepted
    breaks: ipv6
    postures: [closed]
    guest_root: ip6tables -I LEVER_EGRESS -p 58 -j ACCEPT
  - name: range-too-wide
    breaks: just-outside
    postures: [open]
    guest_root: iptables -A LEVER_EGRESS -d 172.0.0.0/8 -j DROP
