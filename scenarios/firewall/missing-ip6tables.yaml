id: missing-ip6tables
guarantee: firewall-integrity
title: Bring-up fails if the guest cannot filter IPv6
postures: [open]
steps:
  - { name: remove-it, tamper: mv /usr/sbin/ip6tables /usr/sbin/ip6tables.gone }
  - { name: bring-up-stops, apply: { expect: { error: "has no `ip6tables`" } } }
cleanup: "[ ! -e /usr/sbin/ip6tables.gone ] || mv /usr/sbin/ip6tables.gone /usr/sbin/ip6tables"
sabotage:
  - name: imitation-installed
    breaks: bring-up-stops
    guest_root: ln -s /usr/sbin/xtables-nft-multi /usr/local/sbin/ip6tables
    undo: rm /usr/local/sbin/ip6tables
