id: commit-failure
guarantee: firewall-integrity
title: A failed IPv6 commit changes nothing, and an interrupted commit is reported and then repaired
postures: [open]
steps:
  - name: break-the-ipv6-commit
    tamper: |
      printf '#!/bin/sh\nsed "s/^COMMIT/-A NO_SUCH_CHAIN -j DROP\\n&/" | /usr/sbin/ip6tables-restore "$@"\n' \
        >/usr/local/sbin/ip6tables-restore
      chmod +x /usr/local/sbin/ip6tables-restore
  - { name: rules-before, run: { from: root, sh: iptables -S; ip6tables -S, save: before } }
  - { name: fails, apply: { posture: closed, expect: { error: the IPv6 commit failed } } }
  - name: nothing-changed
    run:
      from: root
      sh: '[ "$(iptables -S; ip6tables -S)" = "$before" ] && echo same || echo changed'
      prints: same
  - name: die-between-the-families
    tamper: |
      rm /usr/local/sbin/ip6tables-restore
      printf '#!/bin/sh\nkill -9 $PPID\n' >/usr/local/sbin/iptables-restore
      chmod +x /usr/local/sbin/iptables-restore
  - { name: is-reported, apply: { expect: { error: half-applied } } }
  - { name: mend, tamper: rm /usr/local/sbin/iptables-restore }
  - { name: is-rebuilt, apply: { expect: rebuilt, finds: [half-applied] } }
  - name: is-closed
    probe: { from: guest, udp: [198.51.100.7, "2001:db8:1::7"], expect: dropped }
cleanup: rm -f /usr/local/sbin/iptables-restore /usr/local/sbin/ip6tables-restore
sabotage:
  - { name: chain-emptied-first, breaks: nothing-changed, guest_root: ip6tables -F LEVER_EGRESS }
