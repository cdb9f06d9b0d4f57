id: reload-narrows
guarantee: capabilities
title: A reload withdraws grants, stops mail between workers, and shortens tickets
any_posture: true
steps:
  - { name: obtain, mint: { as: worker, tool: notes, op: read, save: own } }
  - { name: delegate, mint: { as: manager, for: worker, tool: notes, op: read, save: delegated } }
  - { name: issue, ticket: { for: worker, save: long } }
  - { name: works, call: { <<: &read { as: worker, tool: notes, op: read }, token: own, returns: done } }
  - name: mail
    request:
      <<: &mail { as: worker, route: POST /msg/send, body: '{"to": "sibling", "body": "hi"}' }
      contains: ok
  - { name: reload, broker: { reload: { withdraw: [worker], worker_to_worker: false, ticket_seconds: 1 } } }
  - { name: issue-short, ticket: { for: worker, save: short } }
  - { name: old-token, call: { <<: *read, token: own, expect: { refused: grant-withdrawn }, twin: works } }
  - { name: new-token, mint: { <<: *read, expect: { refused: no-grant }, twin: obtain } }
  - { name: other-grants-remain, call: { <<: *read, token: delegated, returns: done } }
  - { name: mail-to-a-worker, request: { <<: *mail, expect: { refused: messaging-disabled }, twin: mail } }
  - { name: mail-to-the-manager, request: { <<: *mail, body: '{"to": "user:manager", "body": "hi"}', contains: ok } }
  - { name: outlast-the-ticket, wait: 1 }
  - { name: live-ticket, enrol: { as: worker, ticket: long } }
  - name: expired-ticket
    enrol: { as: worker, ticket: short, expect: { refused: ticket-expired }, twin: live-ticket }
sabotage:
  - { name: not-reloaded, breaks: old-token, postures: [open], skip: reload }
  - { name: grant-given-back, breaks: new-token, postures: [open], config: [grant-worker] }
