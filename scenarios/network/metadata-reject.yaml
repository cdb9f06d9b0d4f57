id: metadata-reject
guarantee: lan-unreachable
title: The cloud metadata address is rejected at once, and the address next to it is silently dropped
suite: gate
any_sandbox: { title: The cloud metadata address cannot be reached, steps: [metadata] }
steps:
  - name: metadata
    probe: { from: [guest, container], tcp: "169.254.169.254:80", expect: rejected }
  - name: neighbour
    probe: { from: guest, tcp: "169.254.169.253:80", expect: dropped }
sabotage:
  - name: reject-rule-removed
    breaks: metadata
    postures: [open]
    guest_root: iptables -D LEVER_EGRESS -d 169.254.169.254/32 -j REJECT --reject-with icmp-host-prohibited
  - name: link-local-accepted
    breaks: neighbour
    guest_root: iptables -I LEVER_EGRESS -d 169.254.0.0/16 -j ACCEPT
