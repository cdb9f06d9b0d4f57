id: mint-limits
guarantee: capabilities
title: A token is never wider or longer-lived than the grant behind it
any_posture: true
steps:
  - { name: obtain, mint: { <<: &read { tool: notes, op: read }, as: worker } }
  - { name: delegate, mint: { <<: *read, as: manager, for: worker } }
  - { name: obtain-coarse, mint: { as: worker, tool: wiki, op: "*" } }
  - { name: obtain-llm, mint: { as: worker, tool: llm, op: generate } }
  - name: unlisted-recipient
    mint: { <<: [*read, &no-grant { expect: { refused: no-grant } }], as: manager, for: sibling, twin: delegate }
  - { name: obtaining-is-not-delegating, mint: { <<: [*read, *no-grant], as: worker, for: sibling, twin: obtain } }
  - { name: delegating-is-not-obtaining, mint: { <<: [*read, *no-grant], as: manager, twin: delegate } }
  - name: llm-for-another
    mint: { <<: *no-grant, as: worker, for: sibling, tool: llm, op: generate, twin: obtain-llm }
  - { name: coarse-without-a-grant, mint: { <<: *no-grant, as: sibling, tool: wiki, op: "*", twin: obtain-coarse } }

  - { name: declared-parameter, mint: { <<: *read, as: worker, constraints: { id: "1" } } }
  - name: undeclared-parameter
    mint:
      { <<: *read, as: worker, constraints: { owner: me },
        expect: { refused: constraint-not-allowed }, twin: declared-parameter }
  - name: constraint-on-the-model
    mint:
      { as: worker, tool: llm, op: generate, constraints: { model: small },
        expect: { refused: constraint-not-allowed }, twin: obtain-llm }
  - name: known-fields
    request:
      <<: &request { as: worker, route: POST /request }
      body: '{"tool": "notes", "op": "read", "constraints": {"id": "1"}}'
      contains: token
  - name: misspelt-field
    request:
      <<: *request
      body: '{"tool": "notes", "op": "read", "constraint": {"id": "1"}}'
      expect: { refused: malformed }
      twin: known-fields

  - { name: shorter-life, mint: { <<: *read, as: worker, ttl_seconds: 60, expires_within: 60 } }
  - { name: longer-life, mint: { <<: *read, as: worker, ttl_seconds: 31536000, expires_within: 86400 } }
sabotage:
  - { name: agent-with-the-grant, breaks: coarse-without-a-grant, postures: [open], use: { sibling: worker } }
