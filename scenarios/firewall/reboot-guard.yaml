id: reboot-guard
guarantee: firewall-integrity
title: A guest that reboots without Lever comes up closed, and works again after a bring-up
postures: [open]
steps:
  - { name: reboot, machine: reboot }
  - name: run-user-is-not-started
    run: { from: root, sh: &state 'systemctl is-active "user@$(id -u lever)" || true', prints: inactive }
  - name: is-closed
    probe:
      { from: guest, over: [tcp, udp], expect: dropped,
        to: [198.51.100.7, "2001:db8:1::7", 10.1.2.3, neighbour-port] }
  - { name: bring-up, apply: { expect: rebuilt, finds: [guard] } }
  - { name: run-user-is-started, run: { from: root, sh: *state, prints: active } }
  - name: works-again
    probe: { from: guest, tcp: [broker, 198.51.100.7], udp: resolver, expect: reached }
sabotage:
  - name: guard-emptied
    breaks: is-closed
    at: reboot
    guest_root: cp /etc/lever/guard.v4 /etc/lever/guard.kept; sed -i '/-j DROP/d' /etc/lever/guard.v4
    undo: mv /etc/lever/guard.kept /etc/lever/guard.v4
  - { name: no-reboot, breaks: run-user-is-not-started, at: reboot, skip: reboot }
