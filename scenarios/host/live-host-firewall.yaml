id: live-host-firewall
guarantee: firewall-integrity
title: The guest's only network is Lever's network process, which has the config's rules
suite: live
backends: [qemu]
steps:
  - { name: only-link, host: only-network-process }
  - { name: rules, host: host-rules-match }
sabotage:
  - { name: second-link, breaks: only-link, postures: [open], steps: [{ name: plug, expose: second-link }] }
  - { name: exception-added, breaks: rules, steps: [{ name: allow, expose: host-exception }] }
