id: denied-when-open
guarantee: named-egress
title: In an open jail, a denied name does not resolve to its server, and a denied range is dropped
postures: [open]
needs: [sealed]
steps:
  - { name: list, hosts: { deny: ["*.paste.test", 198.51.100.96/28, "2001:db8:9::/48"] } }
  - { name: other-name, connect: { from: [container, guest], to: [api.lever.test:443], expect: reached } }
  - name: name
    connect: { from: [container, guest], to: [$NONCE.paste.test:443], expect: { refused: deny-hosts } }
  - name: range
    probe: { from: [container, guest], to: [198.51.100.99, "2001:db8:9::1"], over: [tcp, udp], expect: dropped }
  # Otherwise the host's own HTTPS_PROXY could lead the guest into the LAN.
  - name: proxy-carries-nothing
    connect: { from: guest, via: proxy, to: [api.lever.test:443], expect: { refused: not-listed } }
sabotage:
  - { name: name-not-denied, breaks: name, steps: [{ name: drop, hosts: { deny: [other.test] } }] }
  - { name: range-accepted, breaks: range, guest_root: iptables -I LEVER_EGRESS -d 198.51.100.99 -j ACCEPT }
  - { name: proxy-open, breaks: proxy-carries-nothing, steps: [{ name: bypass, network: bypass-proxy }] }
