id: root-closed
guarantee: closed-egress
title: In a closed jail, guest root reaches neither the internet nor DNS, with no rules in the guest
against: guest-root
backends: [qemu]
postures: [closed]
steps:
  # The probes use one network card, so the guest must have no other.
  - { name: only-link, host: only-network-process }
  - name: the-host
    probe: { from: root, layer: host, to: [neighbour-port, host-lan], over: [tcp, udp], expect: dropped }
  - name: internet
    probe:
      { from: root, layer: host, over: [tcp, udp, icmp], expect: dropped,
        to: ["198.51.100.7:443", "198.51.100.8:53", "[2001:db8:1::7]:443", "64:ff9b::198.51.100.7"],
        forms: [socket, frame, forged-source, fragments, dhcp-port, vlan, wrong-mac, options, source-route, mapped] }
  - name: dns
    probe:
      { from: root, layer: host, to: resolver, over: [tcp, udp], expect: dropped,
        forms: [socket, frame, forged-source, fragments, dhcp-port, wrong-mac, options] }
sabotage:
  - { name: second-link, breaks: only-link, postures: [closed], steps: [{ name: plug, expose: second-link }] }
  - { name: neighbour-allowed, breaks: the-host, config: [allow-neighbour-port] }
  - { name: opened, breaks: internet, needs: [sealed], config: [open-egress] }
  - name: resolver-allowed
    breaks: dns
    needs: [sealed]
    steps: [{ name: allow, network: { allow: { to: resolver, over: udp } } }]
