id: external-tool
guarantee: capabilities
title: An external tool gets the call that the broker checked, with no token and no forged header
any_posture: true
steps:
  - { name: mint, mint: { as: worker, tool: notes, op: read, save: read } }
  - name: token-removed
    request:
      <<: &call
        as: worker
        route: POST /mcp/notes/
        token: read
        body: |
          {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "read",
           "arguments": {"id": 12345678901234567890.10, "_capability": "$TOKEN"}}}
      upstream: { has: ['"id": 12345678901234567890.10'], lacks: [$TOKEN, _capability] }
  - name: forged-headers
    request:
      <<: *call
      headers:
        authorization: Bearer forged
        cookie: session=1
        x-api-key: forged
        x-forwarded-for: 127.0.0.1
        x-lever-caller: manager
        mcp-protocol-version: "2025-06-18"
      upstream:
        has: ["mcp-protocol-version: 2025-06-18"]
        lacks: [authorization, cookie, x-api-key, x-forwarded-for, x-lever-caller]
  - name: headers-that-disagree
    request:
      <<: *call
      headers: { mcp-method: tools/call, mcp-name: purge, mcp-param-id: "2" }
      upstream: { has: ["mcp-method: tools/call"], lacks: [mcp-name, mcp-param-id] }
  - name: path-and-query
    request:
      <<: *call
      route: POST /mcp/notes/admin?as=root
      upstream: { has: [/notes], lacks: [/admin, as=root] }

  # An external tool checks no token, so these refusals can only be the broker's.
  - { name: works, call: { as: worker, token: read, tool: notes, op: read, returns: done } }
  - { name: missing-token, call: { as: worker, tool: notes, op: read, expect: { refused: no-token }, twin: works } }
  - name: another-agents-token
    call: { as: sibling, token: read, tool: notes, op: read, expect: { refused: wrong-holder }, twin: works }

  # `db` refuses a token that is not the named caller's, so it answers only if the broker names the real caller.
  - { name: delegate, mint: { as: manager, for: worker, tool: db, op: read, save: db } }
  - name: first-party-caller
    request:
      as: worker
      route: POST /mcp/db/
      token: db
      headers: { x-lever-caller: manager }
      body: |
        {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "read",
         "arguments": {"_capability": "$TOKEN", "filter": "bob", "table": "A"}}}
      contains: bob
sabotage:
  - { name: rightful-caller, breaks: another-agents-token, postures: [open], use: { sibling: worker } }
