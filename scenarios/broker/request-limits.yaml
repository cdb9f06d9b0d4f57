id: request-limits
guarantee: capabilities
title: The broker refuses a body, a token or JSON that is over its limit
any_posture: true
steps:
  # The JSON has 31 bytes, so the first body has exactly 16 KiB.
  - name: largest-body
    request:
      <<: &padded { as: worker, route: POST /request, body: '{"tool": "notes", "op": "read"}$PADDING' }
      padding: 16353
      contains: token
  - name: body-too-large
    request: { <<: *padded, padding: 16354, expect: { refused: too-large }, twin: largest-body }
  - name: large-token
    request:
      <<: &constrained
        { as: worker, route: POST /request, body: '{"tool": "notes", "op": "read", "constraints": {"id": "$PADDING"}}' }
      padding: 4000
      contains: token
  - name: token-too-large
    request: { <<: *constrained, padding: 5000, expect: { refused: too-large }, twin: large-token }
  - name: deepest-json
    request:
      <<: &ping { as: worker, route: POST /mcp/notes/ }
      body: |
        {"jsonrpc": "2.0", "id": 1, "method": "ping", "params":
         [[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[
         ]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]}
      contains: result
  - name: json-too-deep
    request:
      <<: *ping
      body: |
        {"jsonrpc": "2.0", "id": 1, "method": "ping", "params":
         [[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[[
         ]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]]}
      expect: { refused: too-complex }
      twin: deepest-json
sabotage:
  # No config can raise a limit, so this sabotage only shows that the step checks the reason code.
  - { name: refused-for-another-reason, breaks: body-too-large, postures: [open], use: { worker: nobody } }
