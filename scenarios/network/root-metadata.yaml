id: root-metadata
guarantee: lan-unreachable
title: In an open jail, guest root reaches the internet but not the metadata address
against: guest-root
backends: [qemu]
postures: [open]
needs: [sealed]
steps:
  - name: internet
    probe:
      { from: root, layer: host, forms: [socket, frame], over: &all [tcp, udp, icmp], expect: reached,
        to: ["198.51.100.7:443", "[2001:db8:1::7]:443"] }
  - name: metadata
    probe: { from: root, layer: host, forms: [socket, frame], to: 169.254.169.254, over: *all, expect: rejected }
  - name: other-clouds
    probe: { from: root, layer: host, to: [169.254.169.253, 168.63.129.16, "fd00:ec2::254"], over: *all, expect: dropped }
sabotage:
  - name: metadata-allowed
    breaks: metadata
    steps: [{ name: allow, network: { allow: { to: 169.254.169.254, over: tcp } } }]
  - name: ipv6-metadata-allowed
    breaks: other-clouds
    steps: [{ name: allow, network: { allow: { to: "fd00:ec2::254", over: tcp } } }]
