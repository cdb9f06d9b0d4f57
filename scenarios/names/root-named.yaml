id: root-named
guarantee: named-egress
title: Guest root, with no rules in the guest, reaches only the listed names
against: guest-root
backends: [qemu]
postures: [closed]
needs: [sealed]
steps:
  - name: list
    hosts: { allow: [api.lever.test, 198.51.100.7:443], resolve: { api.lever.test: 198.51.100.80 } }
  # Even a listed address can be reached only through the proxy.
  - { name: leave-the-resolver-out, tamper: ip route del 198.51.100.7 }
  - name: addresses
    probe:
      { from: root, layer: host, to: ["198.51.100.7:443", resolver, neighbour-port], over: [tcp, udp], expect: dropped,
        forms: [socket, frame] }
  - { name: listed, connect: { from: root, via: proxy, to: [api.lever.test:443], expect: reached } }
  - name: unlisted
    connect:
      { from: root, via: proxy, expect: { refused: not-listed }, send: [{ hello: { sni: api.lever.test } }],
        to: [$NONCE.evil.test:443, 198.51.100.80:443, host.lever.internal:443, localhost:443] }
sabotage:
  - name: address-allowed
    breaks: addresses
    steps: [{ name: allow, network: { allow: { to: "198.51.100.7:443", over: udp } } }]
  - { name: list-unchecked, breaks: unlisted, steps: [{ name: bypass, network: bypass-proxy }] }
