id: resume-after-kill
guarantee: lifecycle
title: An instance resumes after all of its processes are killed, and keeps its revocations
postures: [open]
steps:
  - { name: write, run: { from: guest, sh: echo kept >~/note; sync } }
  - { name: worker-works, request: { as: worker, route: GET /tools, contains: '"db"' } }
  - { name: revoke, broker: { revoke: worker } }
  - { name: kill, machine: kill }
  - { name: is-down, host: stopped }
  - { name: resume, apply: { expect: rebuilt, finds: [guard] } }
  - name: disk-is-kept
    run: { from: guest, sh: cat ~/note 2>/dev/null || echo lost; rm -f ~/note, prints: kept }
  - { name: manager-works, request: { as: manager, route: GET /tools, contains: '"db"' } }
  - name: worker-stays-out
    request: { as: worker, route: GET /tools, expect: { refused: revoked }, twin: manager-works }
sabotage:
  - { name: disk-wiped, breaks: disk-is-kept, at: revoke, guest_root: rm /home/lever/note; sync }
  - { name: left-running, breaks: is-down, skip: kill }
