id: drift-detection
guarantee: firewall-integrity
title: Each kind of drift is found, named and repaired, and foreign rules are left alone
suite: gate
# An apply reports drift for each family, so most steps cause one kind of drift in IPv4 and another in IPv6.
steps:
  - name: add-and-remove
    tamper: |
      iptables -A OUTPUT -d 198.51.100.99 -j DROP
      iptables -I LEVER_EGRESS -d 10.9.9.9 -j ACCEPT
      ip6tables -D LEVER_EGRESS -d fc00::/7 -j DROP
  - { name: added-and-removed, apply: { expect: rebuilt, finds: [rule-added, rule-removed] } }
  - name: change-and-reorder
    tamper: |
      iptables-save -t filter | sed 's,-d 172.16.0.0/12,-d 172.16.0.0/16,' | iptables-restore
      ip6tables -D LEVER_EGRESS -d fc00::/7 -j DROP
      ip6tables -I LEVER_EGRESS -d fc00::/7 -j DROP
  - { name: changed-and-reordered, apply: { expect: rebuilt, finds: [rule-changed, rules-reordered] } }
  - name: change-a-port-and-drop-the-jump
    tamper: |
      iptables-save -t filter | sed "s/--dport $ALLOWED_PORT /--dport $SPARE_PORT /" | iptables-restore
      ip6tables -D OUTPUT -j LEVER_EGRESS
  - { name: other-ports-and-no-jump, apply: { expect: rebuilt, finds: [other-ports, jump-missing] } }
  - name: change-the-alias-and-double-the-jump
    tamper: |
      iptables-save -t filter | sed "s,-d $ALIAS_IPV4/32,-d 10.9.9.9/32," | iptables-restore
      ip6tables -A OUTPUT -j LEVER_EGRESS
  - { name: other-alias-and-two-jumps, apply: { expect: rebuilt, finds: [other-alias, jump-doubled] } }
  - name: drop-a-family-and-precede-the-jump
    tamper: |
      nft delete table ip6 filter
      iptables -I OUTPUT -d 198.51.100.98 -j ACCEPT
  - name: one-family-and-a-late-jump
    apply: { expect: rebuilt, finds: [chain-missing, half-applied, jump-not-first] }
  - name: foreign-rules-remain
    run:
      from: root
      sh: iptables -S OUTPUT
      prints: |
        -P OUTPUT ACCEPT
        -A OUTPUT -j LEVER_EGRESS
        -A OUTPUT -d 198.51.100.98/32 -j ACCEPT
        -A OUTPUT -d 198.51.100.99/32 -j DROP
  - { name: repaired, verify: [] }
sabotage:
  - name: listings-replayed
    breaks: added-and-removed
    at: add-and-remove
    guest_root: |
      for tool in "iptables -S LEVER_EGRESS" "ip6tables -S LEVER_EGRESS" "nft -j list ruleset"; do
        name=${tool%% *}
        $tool >/run/$name.listing
        printf '#!/bin/sh\n[ "%s $*" != "%s" ] || exec cat /run/%s.listing\nexec /usr/sbin/%s "$@"\n' \
          $name "$tool" $name $name >/usr/local/sbin/$name
        chmod +x /usr/local/sbin/$name
      done
    undo: cd /usr/local/sbin; rm -f iptables ip6tables nft
  - { name: foreign-rule-lost, breaks: foreign-rules-remain, postures: [open], guest_root: iptables -D OUTPUT 3 }
  - { name: left-drifted, breaks: repaired, postures: [open], guest_root: iptables -A OUTPUT -j LEVER_EGRESS }
