id: ambiguous-json
guarantee: capabilities
title: A call that the tool could read differently from the broker is refused
any_posture: true
steps:
  - { name: mint, mint: { as: manager, for: worker, tool: db, op: read, constraints: { table: A }, save: a } }
  - name: plain
    request:
      <<: &call { as: worker, route: POST /mcp/db/, token: a }
      contains: bob
      body: |
        {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "read",
         "arguments": {"_capability": "$TOKEN", "filter": "bob", "table": "A"}}}
  - name: repeated-key
    request:
      <<: [*call, &refused { expect: { refused: ambiguous-json }, twin: plain }]
      body: |
        {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "read",
         "arguments": {"_capability": "$TOKEN", "filter": "secret", "table": "C", "table": "A"}}}
  - name: key-in-another-case
    request:
      <<: [*call, *refused]
      body: |
        {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "read",
         "arguments": {"_capability": "$TOKEN", "filter": "secret", "table": "A", "Table": "C"}}}
  - name: batch
    request:
      <<: [*call, *refused]
      body: |
        [{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "read",
          "arguments": {"_capability": "$TOKEN", "filter": "bob", "table": "A"}}}]
sabotage:
  # The broker refuses such a body from any caller, so this sabotage only shows that the step checks the reason code.
  - { name: refused-for-another-reason, breaks: repeated-key, use: { worker: nobody } }
