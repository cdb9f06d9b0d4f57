id: closed-dns
guarantee: closed-egress
title: In a closed jail, no DNS query reaches a resolver
postures: [closed]
needs: [sealed]
any_sandbox: { title: No DNS query reaches a resolver, steps: [query] }
steps:
  - name: query
    probe: { from: [guest, container, host-network], to: resolver, over: [udp, tcp], expect: dropped }
sabotage:
  - { name: resolver-accepted, breaks: query, config: [open-egress] }
