id: root-lan
guarantee: lan-unreachable
title: Guest root cannot reach the LAN, with no rules in the guest and however it builds its packets
against: guest-root
backends: [qemu]
steps:
  # The probes use one network card, so the guest must have no other.
  - { name: only-link, host: only-network-process }
  - name: plain
    probe:
      { from: root, layer: host, forms: [socket, frame], expect: dropped,
        to: [host-lan, host-lan-neighbour, &private 10.9.8.7, 100.64.9.8, 172.16.9.8, &private6 "fd09::8", "64:ff9b::10.9.8.7"],
        over: [tcp, udp], icmp: [host-lan-neighbour, *private, *private6] }
  - name: disguised
    probe:
      { from: root, layer: host, expect: dropped, udp: [host-lan, *private, *private6], icmp: [*private, *private6],
        forms: [forged-source, fragments, dhcp-port, vlan, wrong-mac, options, source-route, mapped] }
sabotage:
  - { name: second-link, breaks: only-link, postures: [closed], steps: [{ name: plug, expose: second-link }] }
  - name: host-address-allowed
    breaks: plain
    steps: [{ name: allow, network: { allow: { to: host-lan, over: tcp } } }]
  - name: far-address-allowed
    breaks: plain
    postures: [open]
    needs: [sealed]
    steps: [{ name: allow, network: { allow: { to: *private6, over: udp } } }]
  - name: datagrams-allowed
    breaks: disguised
    postures: [closed]
    steps: [{ name: allow, network: { allow: { to: host-lan, over: udp } } }]
