id: live-closed
guarantee: closed-egress
title: The kernel's rules end by dropping everything, and allow only what the config allows
suite: live
postures: [closed]
steps:
  # Lever owns no internet address that it could probe from a live jail, so these steps read the rules.
  - name: last-rules
    run:
      from: root
      sh: for tool in iptables ip6tables; do $tool -S LEVER_EGRESS | tail -n 1; done
      prints: |
        -A LEVER_EGRESS -j DROP
        -A LEVER_EGRESS -j DROP
  - { name: no-exception, verify: [] }
sabotage:
  - { name: ipv6-left-open, breaks: last-rules, guest_root: ip6tables -D LEVER_EGRESS -j DROP }
  - { name: https-accepted, breaks: no-exception, guest_root: iptables -I LEVER_EGRESS -p tcp --dport 443 -j ACCEPT }
