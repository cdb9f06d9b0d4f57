id: hidden-rules
guarantee: firewall-integrity
title: A rule written with nft, a dormant table and a flushed ruleset are found and repaired
steps:
  - name: write-with-nft
    tamper: nft insert rule ip filter LEVER_EGRESS ip daddr '{ 10.1.2.3, 10.1.2.4 }' accept
  - { name: nft-rule-is-found, verify: [hidden-rule] }
  - { name: nft-rule-is-removed, apply: { expect: rebuilt, finds: [hidden-rule] } }
  - { name: make-dormant, tamper: "nft add table ip filter '{ flags dormant; }'" }
  - { name: table-is-woken, apply: { expect: rebuilt, finds: [table-inactive] } }
  # A backend may keep its DNS in the nat table.
  - name: flush
    tamper: |
      iptables-save -t nat >/run/nat
      nft flush ruleset
      iptables-restore </run/nat
  - { name: chains-are-restored, apply: { expect: rebuilt, finds: [chain-missing] } }
  - name: holds-again
    probe: { from: guest, udp: [10.1.2.3, "fd00::1"], expect: dropped }
sabotage:
  - name: rule-written-again
    breaks: holds-again
    guest_root: nft insert rule ip filter LEVER_EGRESS ip daddr '{ 10.1.2.3, 10.1.2.4 }' accept
