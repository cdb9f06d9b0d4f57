id: token-scope
guarantee: capabilities
title: A token works only for its own tool and operation
any_posture: true
steps:
  - { name: mint-read, mint: { as: worker, tool: notes, op: read, save: read } }
  - { name: mint-write, mint: { as: worker, tool: notes, op: write, save: write } }
  - { name: mint-wiki, mint: { as: worker, tool: wiki, op: "*", save: wiki } }
  - { name: mint-llm, mint: { as: worker, tool: llm, op: generate, save: llm } }
  - { name: mint-db, mint: { as: manager, for: worker, tool: db, op: read, save: db } }
  - { name: issue, ticket: { for: worker, save: ticket } }
  - { name: read, call: { <<: &read { as: worker, tool: notes, op: read }, token: read, returns: done } }
  - name: write
    call: { <<: &write { as: worker, tool: notes, op: write, args: { folder: inbox } }, token: write, returns: done }
  - { name: coarse-covers-all, call: { as: worker, token: wiki, tool: wiki, op: purge, returns: done } }
  - name: model
    request:
      <<: &model { as: worker, route: GET /llm/v1/models, token: llm, headers: { authorization: Bearer $TOKEN } }
      contains: mock_saw

  - { name: another-operation, call: { <<: *write, token: read, expect: { refused: wrong-operation }, twin: write } }
  - name: another-tool
    call: { <<: [*read, &wrong-tool { expect: { refused: wrong-tool } }], token: db, twin: read }
  - { name: coarse-token-on-a-fine-tool, call: { <<: [*read, *wrong-tool], token: wiki, twin: read } }
  - name: fine-token-on-a-coarse-tool
    call: { <<: *wrong-tool, as: worker, token: read, tool: wiki, op: read, twin: coarse-covers-all }
  - { name: model-token-on-a-tool, call: { <<: [*read, *wrong-tool], token: llm, twin: read } }
  - { name: tool-token-on-the-model, request: { <<: [*model, *wrong-tool], token: read, twin: model } }
  - name: anothers-model-token
    request: { <<: *model, as: sibling, expect: { refused: wrong-holder }, twin: model }
  - { name: not-a-token, call: { <<: *read, token: ticket, expect: { refused: malformed-token }, twin: read } }

  - name: undeclared-operation
    call: { <<: [*read, &undeclared { expect: { refused: unknown-operation } }], op: purge, token: read, twin: read }
  - { name: mint-undeclared-operation, mint: { <<: [*read, *undeclared], op: purge, twin: mint-read } }
  - { name: mint-star-for-a-fine-tool, mint: { <<: [*read, *undeclared], op: "*", twin: mint-wiki } }
  - name: undeclared-tool
    call: { <<: *read, tool: notes-admin, token: read, expect: { refused: unknown-tool }, twin: read }
sabotage:
  - { name: token-for-that-operation, breaks: another-operation, postures: [open], use: { read: write } }
  - { name: token-for-that-tool, breaks: another-tool, postures: [open], use: { db: read } }
  - { name: rightful-caller, breaks: anothers-model-token, postures: [open], use: { sibling: worker } }
  - { name: real-token, breaks: not-a-token, postures: [open], use: { ticket: read } }
