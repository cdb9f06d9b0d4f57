id: revoked-agent
guarantee: capabilities
title: A revoked agent is refused on every route, and gets no new certificate or token
any_posture: true
steps:
  - { name: mint, mint: { as: worker, tool: llm, op: generate, save: llm } }
  - { name: delegate, mint: { as: manager, for: worker, tool: notes, op: read } }
  - { name: issue, ticket: { for: worker, save: first } }
  - { name: issue-another, ticket: { for: worker, save: second } }
  - { name: enrol, enrol: { as: worker, ticket: first } }
  - name: model
    request:
      <<: &model { as: worker, route: GET /llm/v1/models, token: llm, headers: { authorization: Bearer $TOKEN } }
      contains: mock_saw
  - name: ping
    request:
      <<: &ping { as: worker, route: POST /mcp/notes/, body: '{"jsonrpc": "2.0", "id": 1, "method": "ping"}' }
      contains: result
  - name: mail
    request:
      <<: &mail { as: worker, route: POST /msg/send, body: '{"to": "manager", "body": "hi"}' }
      contains: ok
  - name: provision
    request: { <<: &provision { as: manager, route: POST /provision, body: '{"worker": "worker"}' }, contains: ticket }
  - { name: revoke, broker: { revoke: worker } }
  - { name: cannot-use-the-model, request: { <<: [*model, &revoked { expect: { refused: revoked } }], twin: model } }
  - { name: cannot-ping, request: { <<: [*ping, *revoked], twin: ping } }
  - { name: cannot-mail, request: { <<: [*mail, *revoked], twin: mail } }
  - { name: cannot-mint, mint: { <<: *revoked, as: worker, tool: llm, op: generate, twin: mint } }
  - { name: cannot-enrol, enrol: { <<: *revoked, as: worker, ticket: second, twin: enrol } }
  - { name: gets-no-ticket, request: { <<: [*provision, *revoked], twin: provision } }
  - { name: gets-no-token, mint: { <<: *revoked, as: manager, for: worker, tool: notes, op: read, twin: delegate } }
sabotage:
  - { name: not-revoked, breaks: cannot-use-the-model, postures: [open], skip: revoke }
