id: neighbour-discovery
guarantee: broker-reachable
title: The host stays reachable after the neighbour cache is flushed
steps:
  - name: flush
    run: { from: root, sh: ip neighbour flush all; ip -6 neighbour flush all }
  - name: alias
    probe: { from: [guest, container], tcp: [broker, allowed-port], expect: reached }
sabotage:
  - name: discovery-dropped
    breaks: alias
    at: flush
    postures: [open]
    backends: [qemu]
    guest_root: ip6tables -I LEVER_EGRESS -p 58 -j DROP
  - name: alias-refused
    breaks: alias
    postures: [closed]
    guest_root: iptables -I LEVER_EGRESS -p tcp --dport "$ALLOWED_PORT" -j REJECT
