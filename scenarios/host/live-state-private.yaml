id: live-state-private
guarantee: key-stays-on-host
title: The broker's keys and records are closed to the host's other users, and are not in the tree
suite: live
any_posture: true
steps:
  - { name: directory, state: { of: directory, expect: private } }
  - { name: ca-key, state: { of: ca-key, expect: private } }
  - { name: token-key, state: { of: token-key, expect: private } }
  - { name: admin-token, state: { of: admin-token, expect: private } }
  - { name: records, state: { of: [audit-log, mail], expect: private } }
  - name: not-in-the-tree
    state: { of: [directory, ca-key, token-key, admin-token, audit-log, mail], expect: outside-the-tree }
sabotage:
  - { name: directory-opened, breaks: directory, steps: [{ name: open, expose: { mode: directory } }] }
  - { name: ca-key-opened, breaks: ca-key, postures: [open], steps: [{ name: open, expose: { mode: ca-key } }] }
  - name: token-key-opened
    breaks: token-key
    postures: [open]
    steps: [{ name: open, expose: { mode: token-key } }]
  - name: admin-token-opened
    breaks: admin-token
    postures: [open]
    steps: [{ name: open, expose: { mode: admin-token } }]
  - { name: log-opened, breaks: records, postures: [open], steps: [{ name: open, expose: { mode: audit-log } }] }
  - name: key-in-the-tree
    breaks: not-in-the-tree
    postures: [open]
    steps: [{ name: move, expose: { in-tree: ca-key } }]
