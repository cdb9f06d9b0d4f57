id: mcp-methods
guarantee: capabilities
title: Only the handshake, the listing, pings, notifications and responses reach a tool without a token
any_posture: true
steps:
  # The stand-in tool answers every method, so only the broker can refuse one.
  - name: ping
    request:
      <<: &post { as: worker, route: POST /mcp/notes/ }
      body: '{"jsonrpc": "2.0", "id": 1, "method": "ping"}'
      contains: result
  - name: discover
    request: { <<: *post, body: '{"jsonrpc": "2.0", "id": 1, "method": "server/discover"}', contains: result }
  - name: notification
    request:
      <<: *post
      body: '{"jsonrpc": "2.0", "method": "notifications/cancelled"}'
      upstream: { has: [notifications/cancelled] }
  - name: response
    request: { <<: *post, body: '{"jsonrpc": "2.0", "id": 7, "result": {}}', upstream: { has: [result] } }
  - name: resources
    request:
      <<: [*post, &refused { expect: { refused: method-not-allowed }, twin: ping }]
      body: '{"jsonrpc": "2.0", "id": 1, "method": "resources/read", "params": {"uri": "file:///notes"}}'
  - name: prompts
    request: { <<: [*post, *refused], body: '{"jsonrpc": "2.0", "id": 1, "method": "prompts/get"}' }
  - name: call-in-another-case
    request:
      <<: [*post, *refused]
      body: '{"jsonrpc": "2.0", "id": 1, "method": "Tools/Call", "params": {"name": "purge"}}'
  - name: request-without-an-id
    request: { <<: [*post, *refused], body: '{"jsonrpc": "2.0", "method": "resources/subscribe"}' }
  - name: notification-with-an-id
    request: { <<: [*post, *refused], body: '{"jsonrpc": "2.0", "id": 1, "method": "notifications/cancelled"}' }
  - name: put
    request: { as: worker, route: PUT /mcp/notes/, expect: { refused: wrong-http-method }, twin: ping }
  - name: no-certificate
    request:
      { <<: *post, as: nobody, body: '{"jsonrpc": "2.0", "id": 1, "method": "ping"}',
        expect: { refused: no-certificate }, twin: ping }

  # The stand-in offers resources and prompts, lists `purge`, and opens a session.
  - name: handshake
    request:
      <<: *post
      body: '{"jsonrpc": "2.0", "id": 1, "method": "initialize"}'
      contains: '"tools":{}'
      lacks: [resources, prompts]
  - name: coarse-listing
    request:
      { as: worker, route: POST /mcp/wiki/, body: &list '{"jsonrpc": "2.0", "id": 1, "method": "tools/list"}',
        contains: purge }
  - { name: fine-listing, request: { <<: *post, body: *list, contains: _capability, lacks: [purge] } }
  - name: own-session
    request:
      <<: &stream { route: GET /mcp/notes/, headers: { mcp-session-id: stand-in-session } }
      as: worker
      upstream: { has: ["mcp-session-id: stand-in-session"] }
  - name: anothers-session
    request: { <<: *stream, as: sibling, expect: { refused: wrong-session }, twin: own-session }
sabotage:
  - { name: certificate-shown, breaks: no-certificate, postures: [open], use: { nobody: worker } }
  - { name: owner-of-the-session, breaks: anothers-session, postures: [open], use: { sibling: worker } }
