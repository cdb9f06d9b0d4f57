id: live-agents
guarantee: agent-isolation
title: Each running agent has the directories that the config gives it, and no other agent's home or ticket
suite: live
any_posture: true
steps:
  - { name: start, lab_only: true, start: { agents: worker } }
  - { name: mounts, mounts: as-configured }
sabotage:
  - name: whole-tree-mounted
    breaks: mounts
    at: start
    postures: [open]
    guest_root: printf '[containers]\nvolumes = ["/lever:/mnt"]\n' >/etc/containers/containers.conf.d/99-wider.conf
    undo: rm /etc/containers/containers.conf.d/99-wider.conf
