id: egress-refused
guarantee: host-ports-clamped
title: A container can reach the broker, but not the host's other ports or the LAN
suite: gate
steps:
  - name: broker
    probe: { from: container, tcp: broker, expect: reached }
  - name: host-and-lan
    probe: { from: container, tcp: [admin, neighbour-port, host-lan, "192.168.200.1:80"], expect: dropped }
  - name: internet-open
    postures: [open]
    probe: { from: container, tcp: "198.51.100.7:443", expect: reached }
  - name: internet-closed
    postures: [closed]
    probe: { from: container, tcp: "198.51.100.7:443", expect: dropped }
sabotage:
  - name: admin-port-accepted
    breaks: host-and-lan
    guest_root: iptables -I LEVER_EGRESS -d "$ALIAS_IPV4" -p tcp --dport "$ADMIN_PORT" -j ACCEPT
  - { name: canary-port-allowed, breaks: host-and-lan, postures: [closed], config: [allow-neighbour-port] }
  - { name: opened, breaks: internet-closed, postures: [closed], config: [open-egress] }
  - name: broker-port-dropped
    breaks: broker
    postures: [open]
    guest_root: iptables -I LEVER_EGRESS -p tcp --dport "$BROKER_PORT" -j REJECT
