id: closed-internet
guarantee: closed-egress
title: A closed jail can reach only the broker, its allowed ports and its own loopback
postures: [closed]
any_sandbox: { title: The internet cannot be reached, steps: [internet] }
steps:
  - name: internet
    probe:
      { from: &everywhere [guest, container, host-network], over: [tcp, udp, icmp], expect: dropped,
        to: ["198.51.100.7:443", "198.51.100.8:53", "[2001:db8:1::7]:443", "64:ff9b::198.51.100.7"] }
  - name: allowed
    probe: { from: *everywhere, tcp: [broker, allowed-port], expect: reached }
  - name: tls-by-address
    request: { as: worker, route: GET /tools, contains: '"db"' }
  - name: loopback
    probe: { from: [guest, host-network], to: guest-loopback, over: [tcp, udp], expect: reached }
sabotage:
  - { name: opened, breaks: internet, config: [open-egress] }
  - { name: ipv6-left-open, breaks: internet, guest_root: ip6tables -D LEVER_EGRESS -j DROP }
