id: state-stays-private
guarantee: key-stays-on-host
title: A new mailbox is private, and a bring-up closes a state directory that was left open
any_posture: true
steps:
  - name: use-a-mailbox
    request: { as: sibling, route: POST /msg/list, body: '{"peek":true}', contains: '"events"' }
  - { name: mailbox, state: { of: mail, expect: private } }
  - { name: open-the-directory, expose: { mode: directory } }
  - { name: bring-up, apply: { expect: unchanged } }
  - { name: closed-again, state: { of: directory, expect: private } }
sabotage:
  - { name: mailbox-opened, breaks: mailbox, steps: [{ name: open, expose: { mode: mail } }] }
  - { name: no-bring-up, breaks: closed-again, postures: [open], skip: bring-up, at: bring-up }
