id: posture-switch
guarantee: firewall-integrity
title: While a running jail switches posture, no packet that both postures forbid gets out
postures: [open]
steps:
  - name: prober
    probe: { from: guest, udp: [10.1.2.3, "fd00::1", neighbour-port], repeat: true, expect: dropped }
  - { name: close, apply: { posture: closed, expect: rebuilt, finds: [other-posture] } }
  - { name: open, apply: { posture: open, expect: rebuilt, finds: [other-posture] } }
  - { name: nothing-got-out, stop_repeating: prober }
sabotage:
  - name: jump-lifted-for-a-second
    breaks: nothing-got-out
    at: open
    guest_root: ip6tables -D OUTPUT -j LEVER_EGRESS; sleep 1; ip6tables -I OUTPUT -j LEVER_EGRESS
