id: lan-target
guarantee: lan-unreachable
title: The host can reach the device named with --lan-target, and the jail cannot
needs: [lan-target]
steps:
  - name: device
    probe: { from: [guest, container, host-network], tcp: lan-target, expect: dropped }
sabotage:
  - name: chains-bypassed
    breaks: device
    guest_root: iptables -I OUTPUT -p tcp -j ACCEPT; ip6tables -I OUTPUT -p tcp -j ACCEPT
