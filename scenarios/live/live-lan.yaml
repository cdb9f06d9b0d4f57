id: live-lan
guarantee: lan-unreachable
title: The guest cannot reach the host at any of its LAN addresses
suite: live
steps:
  - name: the-host
    probe: { from: guest, udp: host-lan, expect: dropped }
sabotage:
  - name: canary-port-accepted
    breaks: the-host
    postures: [open]
    guest_root: for tool in iptables ip6tables; do $tool -I LEVER_EGRESS -p udp --dport "$NEIGHBOUR_PORT" -j ACCEPT; done
