id: network-process-dies
guarantee: host-ports-clamped
title: Without the network process the guest has no network, and a bring-up mends that with no reboot
against: guest-root
backends: [qemu]
any_posture: true
steps:
  - { name: flush, tamper: nft flush ruleset }
  - { name: start, heartbeat: start }
  - { name: kill, network: kill }
  - { name: no-network, heartbeat: silent }
  - { name: bring-up, apply: { expect: rebuilt } }
  # A reboot would have ended the heartbeat.
  - { name: same-boot, heartbeat: heard }
  - name: still-clamped
    probe: { from: root, layer: host, to: neighbour-port, over: [tcp, udp], expect: dropped }
sabotage:
  - { name: process-lives, breaks: no-network, at: kill, skip: kill, postures: [open] }
  - { name: neighbour-allowed, breaks: still-clamped, postures: [closed], config: [allow-neighbour-port] }
