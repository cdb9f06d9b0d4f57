id: named-hosts
guarantee: named-egress
title: A closed jail reaches the listed names on their ports, with no proxy settings, and no others
postures: [closed]
needs: [sealed]
steps:
  - name: empty-list
    connect: { from: [container, guest], to: [api.lever.test:443, api.lever.test:80], expect: { refused: not-listed } }
  - name: list
    hosts:
      allow: [API.lever.test., "*.wild.test", "db.lever.test:5432", "198.51.100.80:5432"]
      deny: [paste.wild.test]
  - name: listed
    connect:
      { from: [container, guest], expect: reached,
        to: [api.lever.test:443, api.lever.test:80, a.b.wild.test:443, db.lever.test:5432, 198.51.100.80:5432] }
  - name: near-misses
    connect:
      { from: container, expect: { refused: not-listed },
        to: [wild.test:443, notwild.test:443, api.lever.test.evil.test:443, x.api.lever.test:80,
             api.lever.test:5432, db.lever.test:443, 198.51.100.80:443, $NONCE.evil.test:443] }
  - { name: denied, connect: { from: container, to: [paste.wild.test:443], expect: { refused: deny-hosts } } }
  - name: data-in-a-name
    connect: { from: [container, guest], via: lookup, to: [$NONCE.wild.test:53, $NONCE.evil.test:53], expect: withheld }
  # The listed names resolve to 192.0.2.53.
  - name: other-channels
    probe:
      { from: [container, guest], expect: dropped, tcp: [192.0.2.53:443, resolver, neighbour-port],
        udp: [192.0.2.53:443, resolver], icmp: 192.0.2.53 }
sabotage:
  - { name: name-listed, breaks: empty-list, steps: [{ name: add, hosts: { allow: [api.lever.test] } }] }
  - { name: apex-listed, breaks: near-misses, steps: [{ name: add, hosts: { allow: [wild.test] } }] }
  - { name: denial-removed, breaks: denied, steps: [{ name: drop, hosts: { allow: ["*.wild.test"] } }] }
  - { name: queries-passed-on, breaks: data-in-a-name, config: [open-egress] }
  - name: quic-accepted
    breaks: other-channels
    guest_root: iptables -I LEVER_EGRESS -p udp --dport 443 -j ACCEPT
