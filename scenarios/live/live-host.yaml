id: live-host
guarantee: host-ports-clamped
title: The guest can reach the broker's port, but not the host's other ports
suite: live
steps:
  - name: other-ports
    probe: { from: guest, tcp: [admin, host-paths, host-lan], udp: [neighbour-port, host-lan], expect: dropped }
  - name: broker
    probe: { from: guest, tcp: broker, expect: reached }
sabotage:
  - name: alias-accepted
    breaks: other-ports
    guest_root: iptables -I LEVER_EGRESS -d "$ALIAS_IPV4" -j ACCEPT
