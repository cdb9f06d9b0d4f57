id: live-broker
guarantee: broker-reachable
title: The running broker answers the guest
suite: live
steps:
  - name: broker
    probe: { from: guest, tcp: broker, expect: reached }
sabotage:
  - name: port-rejected
    breaks: broker
    postures: [open]
    guest_root: iptables -I LEVER_EGRESS -p tcp --dport "$BROKER_PORT" -j REJECT
