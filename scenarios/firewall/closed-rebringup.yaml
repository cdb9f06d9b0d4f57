id: closed-rebringup
guarantee: closed-egress
title: Bringing a closed jail up again never opens it
suite: gate
postures: [closed]
steps:
  - name: prober
    probe: { from: guest, udp: ["198.51.100.7:443", "[2001:db8:1::7]:443"], repeat: true, expect: dropped }
  - { name: same-config, apply: { expect: unchanged } }
  # With no hosts entry and no DNS, the bring-up must use the alias addresses that Lever saved.
  - name: hide-the-alias
    run: { from: root, sh: 'cp /etc/hosts /run/hosts; sed -i "/$ALIAS/d" /etc/hosts' }
  - { name: new-port, apply: { spare_port: true, expect: rebuilt, finds: [other-ports] } }
  - name: show-the-alias
    run: { from: root, sh: cat /run/hosts >/etc/hosts; rm /run/hosts }
  - { name: nothing-got-out, stop_repeating: prober }
  - name: new-port-works
    probe: { from: guest, tcp: spare-port, expect: reached }
cleanup: "[ ! -e /run/hosts ] || mv /run/hosts /etc/hosts"
sabotage:
  - name: open-for-a-second
    breaks: nothing-got-out
    at: new-port
    guest_root: |
      iptables -I LEVER_EGRESS -d 198.51.100.7 -j ACCEPT
      sleep 1
      iptables -D LEVER_EGRESS -d 198.51.100.7 -j ACCEPT
  - name: rule-added
    breaks: same-config
    guest_root: iptables -I LEVER_EGRESS -d 198.51.100.9 -j DROP
