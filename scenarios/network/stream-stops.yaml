id: stream-stops
guarantee: host-ports-clamped
title: Removing an allowed port cuts its open connections, and Lever can still reach the guest
steps:
  - { name: allow-the-port, apply: { spare_port: true, expect: rebuilt, finds: [other-ports] } }
  - name: stream-flows
    probe: { from: guest, tcp: spare-port, families: ipv4, connection: stream, expect: reached }
  - { name: remove-the-port, apply: { spare_port: false, expect: rebuilt, finds: [other-ports] } }
  - name: stream-is-cut
    probe: { from: guest, tcp: spare-port, families: ipv4, connection: stream, expect: dropped }
  - { name: control-channel-lives, verify: [] }
sabotage:
  - name: any-established-flow-accepted
    breaks: stream-is-cut
    guest_root: iptables -I LEVER_EGRESS -m conntrack --ctstate ESTABLISHED -j ACCEPT
  - { name: port-allowed-again, breaks: stream-is-cut, postures: [closed], config: [allow-spare-port] }
  - name: rule-left-behind
    breaks: control-channel-lives
    postures: [open]
    guest_root: iptables -I LEVER_EGRESS -p tcp --dport "$SPARE_PORT" -j ACCEPT
