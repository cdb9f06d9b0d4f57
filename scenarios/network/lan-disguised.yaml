id: lan-disguised
guarantee: lan-unreachable
title: A private IPv4 address is also dropped in its IPv4-mapped and NAT64 forms
any_sandbox: { title: No private address can be reached in IPv4-mapped or NAT64 form, steps: [mapped, nat64] }
steps:
  - name: mapped
    probe:
      { from: &everywhere [guest, container, host-network], over: [tcp, udp], expect: dropped,
        to: ["::ffff:10.1.2.3", "::ffff:192.168.200.1"] }
  - name: nat64
    probe:
      { from: *everywhere, over: [tcp, udp, icmp], expect: dropped,
        to: ["64:ff9b::10.1.2.3", "64:ff9b::127.0.0.1", "64:ff9b::169.254.169.254", "64:ff9b:1::1"] }
  - name: public-behind-nat64
    postures: [open]
    probe: { from: *everywhere, tcp: "64:ff9b::198.51.100.7", expect: reached }
sabotage:
  - name: nat64-rule-removed
    breaks: nat64
    postures: [open]
    guest_root: ip6tables -D LEVER_EGRESS -d 64:ff9b::10.0.0.0/104 -j DROP
  - name: private-range-accepted
    breaks: mapped
    postures: [closed]
    guest_root: iptables -I LEVER_EGRESS -d 10.1.0.0/16 -j ACCEPT
