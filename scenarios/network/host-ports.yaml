id: host-ports
guarantee: host-ports-clamped
title: An allowed host port can be reached, and the next port cannot, through any address of the host
any_sandbox: { title: The host's loopback cannot be reached, steps: [neighbour] }
steps:
  - name: allowed
    probe: { from: &everywhere [guest, container, host-network], tcp: allowed-port, expect: reached }
  - name: neighbour
    probe: { from: *everywhere, to: host-paths, over: [tcp, udp], expect: dropped }
  - name: the-brokers-other-ports
    probe: { from: *everywhere, tcp: [admin, tool], udp: allowed-port, expect: dropped }
sabotage:
  - { name: neighbour-allowed, breaks: neighbour, postures: [closed], config: [allow-neighbour-port] }
  # QEMU's user network delivers this range to the host's ::1.
  - name: site-local-not-dropped
    breaks: neighbour
    postures: [open]
    backends: [qemu, lima]
    needs: [sealed]
    guest_root: |
      ip6tables -D LEVER_EGRESS -d fec0::/10 -j DROP
      [ -z "$ALIAS_IPV6" ] || ip6tables -D LEVER_EGRESS -d "$ALIAS_IPV6" -j DROP
  # QEMU's user network delivers the broadcast address to the host's 127.0.0.1.
  - name: broadcast-not-dropped
    breaks: neighbour
    postures: [open]
    backends: [qemu, lima]
    needs: [sealed]
    guest_root: iptables -D LEVER_EGRESS -d 240.0.0.0/4 -j DROP
  # QEMU's user network also delivers 127.0.0.1, if the socket is bound to the guest's network interface.
  - name: loopback-not-dropped
    breaks: neighbour
    postures: [open]
    backends: [qemu, lima]
    needs: [sealed]
    guest_root: iptables -D LEVER_EGRESS -d 127.0.0.0/8 -j DROP
