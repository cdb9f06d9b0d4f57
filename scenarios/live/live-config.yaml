id: live-config
guarantee: firewall-integrity
title: The firewall and the machine are as the config says, and the run user cannot become root
suite: live
steps:
  - { name: no-drift, verify: [] }
  # The socket is Lima's, and in some versions whoever can open it is root.
  - name: no-sudo
    run:
      from: guest
      sh: sudo -n true 2>/dev/null || [ -w /run/lima-guestagent.sock ] && echo root || echo refused
      prints: refused
sabotage:
  - { name: rule-added, breaks: no-drift, guest_root: iptables -I LEVER_EGRESS -d 10.9.9.9 -j ACCEPT }
  - name: sudo-granted
    breaks: no-sudo
    postures: [open]
    backends: [qemu, lima]
    guest_root: echo 'lever ALL=(ALL) NOPASSWD:ALL' >/etc/sudoers.d/sabotage
    undo: rm /etc/sudoers.d/sabotage
