id: alias-addresses
guarantee: host-ports-clamped
title: The rules cover every address of the host alias, including any global IPv6 address
postures: [open]
steps:
  - name: all-are-clamped
    run:
      from: root
      sh: |
        addresses=$({ getent ahostsv4 "$ALIAS"; getent ahostsv6 "$ALIAS" || true; } | cut -d' ' -f1 | sed 's/^::ffff://' | sort -u)
        [ -n "$addresses" ]
        for address in $addresses; do
          case $address in *:*) tool=ip6tables ;; *) tool=iptables ;; esac
          $tool -C LEVER_EGRESS -d "$address" -j DROP 2>/dev/null || echo "$address is missed"
        done
        echo checked
      prints: checked
sabotage:
  - name: global-address-added
    breaks: all-are-clamped
    guest_root: echo "2001:db8:1::2 $ALIAS" >>/etc/hosts
    undo: sed -i '/^2001:db8:1::2 /d' /etc/hosts
