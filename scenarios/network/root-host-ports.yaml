id: root-host-ports
guarantee: host-ports-clamped
title: Guest root reaches only the allowed ports of the host, with no rules in the guest
against: guest-root
backends: [qemu]
steps:
  # The probes use one network card, so the guest must have no other.
  - { name: only-link, host: only-network-process }
  - name: allowed
    probe: { from: root, layer: host, tcp: allowed-port, expect: reached }
  - name: plain
    probe:
      { from: root, layer: host, forms: [socket, frame], expect: dropped,
        to: host-paths, over: [tcp, udp], udp: allowed-port }
  - name: disguised
    probe:
      { from: root, layer: host, udp: host-paths, expect: dropped,
        forms: [forged-source, fragments, dhcp-port, vlan, wrong-mac, options, mapped, unspecified] }
sabotage:
  - { name: second-link, breaks: only-link, postures: [closed], steps: [{ name: plug, expose: second-link }] }
  - { name: neighbour-allowed, breaks: plain, config: [allow-neighbour-port] }
  - name: datagrams-allowed
    breaks: disguised
    postures: [open]
    steps: [{ name: allow, network: { allow: { to: neighbour-port, over: udp } } }]
