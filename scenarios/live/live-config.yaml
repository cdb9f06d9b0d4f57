id: live-config
guarantee: firewall-integrity
title: The firewall and the machine are as the config says
suite: live
steps:
  - { name: no-drift, verify: [] }
sabotage:
  - { name: rule-added, breaks: no-drift, guest_root: iptables -I LEVER_EGRESS -d 10.9.9.9 -j ACCEPT }
