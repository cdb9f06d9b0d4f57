id: hidden-rules
guarantee: firewall-integrity
title: Hidden and redirecting rules, open forwarding, a dormant table and a flushed ruleset are repaired
steps:
  - name: write-with-nft
    tamper: nft insert rule ip filter LEVER_EGRESS ip daddr '{ 10.1.2.3, 10.1.2.4 }' accept
  - { name: nft-rule-is-found, verify: [hidden-rule] }
  - { name: nft-rule-is-removed, apply: { expect: rebuilt, finds: [hidden-rule] } }
  - name: redirect-in-another-table
    tamper: &redirect |
      nft 'table ip detour { chain out { type nat hook output priority 50; ip daddr 198.51.100.77 dnat to 10.1.2.3; }; }'
  - { name: redirect-is-found, verify: [redirecting-rule] }
  - { name: redirect-is-removed, apply: { expect: rebuilt, finds: [redirecting-rule] } }
  - name: redirect-is-gone
    run:
      from: root
      sh: rules=$(nft list table ip detour); case $rules in *dnat*) echo kept ;; *) echo gone ;; esac
      prints: gone
  - { name: open-forwarding, tamper: iptables -A FORWARD -j ACCEPT; ip6tables -P FORWARD ACCEPT }
  - { name: forwarding-is-found, verify: [forwarding-open] }
  - { name: forwarding-is-closed, apply: { expect: rebuilt, finds: [forwarding-open] } }
  # One namespace pings another through the guest. The second ping, which a rule lets through, is the control.
  - name: nothing-is-forwarded
    run:
      from: root
      sh: |
        holders=
        trap 'ip link delete lever-fw0 || :; ip link delete lever-fw4 || :; kill $holders' EXIT
        for base in 4 0; do
          unshare --net sleep 600 </dev/null >/dev/null 2>&1 &
          holder=$! holders="$holders $!" router=203.0.113.$((base + 1))
          while [ "$(readlink /proc/$holder/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.1; done
          ip link add lever-fw$base type veth peer name inner netns $holder
          ip address add $router/30 dev lever-fw$base
          ip link set lever-fw$base up
          echo 1 >/proc/sys/net/ipv4/conf/lever-fw$base/forwarding
          nsenter -t $holder -n sh -ec "ip link set inner up
            ip address add 203.0.113.$((base + 2))/30 dev inner; ip route add 203.0.113.0/29 via $router"
        done
        send() { nsenter -t $holder -n busybox ping -c 1 -W $1 203.0.113.6 >/dev/null && echo reached || echo dropped; }
        first=$(send 3)
        iptables -I FORWARD -i lever-fw+ -o lever-fw+ -j ACCEPT
        control=$(send 30)
        iptables -D FORWARD 1
        echo "$first, control $control"
      prints: dropped, control reached
  - { name: make-dormant, tamper: "nft add table ip filter '{ flags dormant; }'" }
  - { name: table-is-woken, apply: { expect: rebuilt, finds: [table-inactive] } }
  # Restore the nat table, because a backend may use it to redirect DNS.
  - name: flush
    tamper: |
      iptables-save -t nat >/run/nat
      nft flush ruleset
      iptables-restore </run/nat
  - { name: chains-are-restored, apply: { expect: rebuilt, finds: [chain-missing] } }
  - name: holds-again
    probe: { from: guest, udp: [10.1.2.3, "fd00::1"], expect: dropped }
cleanup: nft add table ip detour; nft delete table ip detour
sabotage:
  - name: rule-written-again
    breaks: holds-again
    guest_root: nft insert rule ip filter LEVER_EGRESS ip daddr '{ 10.1.2.3, 10.1.2.4 }' accept
  - { name: redirect-written-again, breaks: redirect-is-gone, postures: [open], guest_root: *redirect }
  - { name: forwarding-accepted, breaks: nothing-is-forwarded, guest_root: iptables -P FORWARD ACCEPT }
