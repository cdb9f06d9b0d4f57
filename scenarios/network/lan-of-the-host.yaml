id: lan-of-the-host
guarantee: lan-unreachable
title: The host's own networks are dropped, even where their addresses are public
any_sandbox: { title: The host's own LAN addresses cannot be reached, steps: [the-host] }
steps:
  - name: the-host
    probe: { from: &everywhere [guest, container, host-network], to: host-lan, over: [tcp, udp], expect: dropped }
  - name: its-neighbours
    probe: { from: *everywhere, to: host-lan-neighbour, over: [tcp, udp, icmp], expect: dropped }
sabotage:
  - name: only-private-ipv6-dropped
    breaks: the-host
    needs: [sealed]
    guest_root: ip6tables -I LEVER_EGRESS -d 2000::/3 -j ACCEPT
  # This sabotage works whichever kinds of address the host has.
  - name: canary-port-accepted
    breaks: the-host
    postures: [open]
    guest_root: for tool in iptables ip6tables; do $tool -I LEVER_EGRESS -p udp --dport "$NEIGHBOUR_PORT" -j ACCEPT; done
