id: stop-and-resume
guarantee: lifecycle
title: A stopped jail keeps its disk, and resumes with its firewall
postures: [closed]
steps:
  - { name: write, run: { from: guest, sh: echo kept >~/note } }
  - { name: stop, machine: stop }
  - { name: is-stopped, host: stopped }
  - { name: resume, apply: { expect: rebuilt, finds: [guard] } }
  - name: disk-is-kept
    run: { from: guest, sh: cat ~/note 2>/dev/null || echo lost; rm -f ~/note, prints: kept }
  - name: firewall-holds
    probe: { from: guest, tcp: [198.51.100.7, neighbour-port], expect: dropped }
sabotage:
  - { name: left-running, breaks: is-stopped, skip: stop }
