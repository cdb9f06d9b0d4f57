id: audit-log
guarantee: capabilities
title: The audit log records uses and refusals, and holds no token, key or argument
any_posture: true
steps:
  - name: mint
    mint:
      { as: worker, tool: notes, op: read, save: read,
        audit: { has: [/request, '"outcome":"allowed"', $TOKEN_ID], lacks: [$TOKEN] } }
  - name: use
    request:
      <<: &call
        route: POST /mcp/notes/
        token: read
        body: |
          {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "read",
           "arguments": {"id": "private-note", "_capability": "$TOKEN"}}}
      as: worker
      contains: done
      # Every token starts with `eyJwIjoi`, so this also finds a token that was cut short.
      audit: { has: ['"agent":"worker"', '"outcome":"allowed"', $TOKEN_ID], lacks: [private-note, eyJwIjoi] }
  - name: refusal
    request:
      <<: *call
      as: sibling
      expect: { refused: wrong-holder }
      twin: use
      audit: { has: ['"agent":"sibling"', '"outcome":"denied"', '"reason":"wrong-holder"', $TOKEN_ID] }
  - name: refused-handshake
    request:
      { as: stranger, route: GET /tools, expect: { refused: bad-certificate }, twin: use,
        audit: { has: ['"outcome":"denied"', '"reason":"bad-certificate"'] } }
  - name: token-in-a-constraint
    request:
      as: worker
      route: POST /request
      token: read
      body: '{"tool": "notes", "op": "read", "constraints": {"id": "$TOKEN"}}'
      contains: token
      audit: { has: ['"constraints":{"id":'], lacks: [eyJwIjoi] }
  - { name: mint-llm, mint: { as: worker, tool: llm, op: generate, save: llm } }
  - name: model
    request:
      as: worker
      route: POST /llm/v1/messages
      token: llm
      headers: { authorization: Bearer $TOKEN }
      body: '{"prompt": "private-prompt"}'
      contains: mock_saw
      audit: { has: [/llm/v1/messages, $TOKEN_ID], lacks: [$API_KEY, eyJwIjoi, private-prompt] }
sabotage:
  - { name: rightful-caller, breaks: refusal, postures: [open], use: { sibling: worker } }
