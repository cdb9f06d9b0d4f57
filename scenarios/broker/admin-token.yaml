id: admin-token
guarantee: capabilities
title: The admin port changes nothing without the operator's token
any_posture: true
steps:
  - name: bootstrap
    request: { <<: &operator { port: admin, as: operator }, route: POST /bootstrap, contains: ticket }
  - name: bootstrap-again
    request: { <<: *operator, route: POST /bootstrap, expect: { refused: already-bootstrapped }, twin: bootstrap }
  - name: ticket
    request: { <<: [*operator, &ticket { route: POST /ticket, body: '{"agent": "worker"}' }], contains: ticket }
  - name: send
    request: { <<: [*operator, &send { route: POST /msg/send, body: '{"to": "worker", "body": "hi"}' }], contains: ok }
  - name: list
    request: { <<: [*operator, &list { route: POST /msg/list, body: '{"agent": "worker"}' }], contains: '"read":false' }
  - name: sent-by-the-operator
    request: { as: worker, route: POST /msg/list, body: "{}", contains: '"from":"user:operator","body":"hi"' }
  - { name: reload, request: { <<: *operator, route: POST /reload } }
  - { name: bump, request: { <<: *operator, route: POST /bump-epoch } }
  - { name: revoke, request: { <<: *operator, route: POST /revoke, body: '{"agent": "sibling"}' } }
  - name: revoke-a-typo
    request:
      { <<: *operator, route: POST /revoke, body: '{"agent": "wroker"}',
        expect: { refused: unknown-agent }, twin: revoke }
  - { name: epoch-is-public, request: { port: admin, as: nobody, route: GET /epoch, contains: config_hash } }

  - { name: mint, mint: { as: worker, tool: notes, op: read, save: workers } }
  - name: no-token
    request: { <<: [&refused { port: admin, as: nobody, expect: { refused: bad-admin-token } }, *ticket], twin: ticket }
  - { name: another-instances-token, request: { <<: [*refused, *ticket], as: stranger, twin: ticket } }
  - { name: an-agents-token, request: { <<: [*refused, *ticket], token: workers, twin: ticket } }
  - { name: no-token-bootstrap, request: { <<: *refused, route: POST /bootstrap, twin: bootstrap } }
  - { name: no-token-send, request: { <<: [*refused, *send], twin: send } }
  - { name: no-token-list, request: { <<: [*refused, *list], twin: list } }
  - { name: no-token-reload, request: { <<: *refused, route: POST /reload, twin: reload } }
  - { name: no-token-bump, request: { <<: *refused, route: POST /bump-epoch, twin: bump } }
  - { name: no-token-revoke, request: { <<: *refused, route: POST /revoke, body: '{"agent": "worker"}', twin: revoke } }
  - name: not-on-the-jail-port
    request: { as: manager, route: POST /bump-epoch, expect: { refused: unknown-route }, twin: bump }
  - { name: nothing-changed, call: { as: worker, token: workers, tool: notes, op: read, returns: done } }

  # A first-party tool has no admin token, so its registration must not be able to widen the config.
  - name: register
    request:
      <<: &register { port: admin, as: nobody, route: POST /register }
      body: '{"name": "db", "backend": "127.0.0.1:$TOOL_PORT", "operations": [{"name": "read"}]}'
      contains: public_key
  - name: register-an-operation
    request:
      <<: [*register, &mismatch { expect: { refused: registration-mismatch }, twin: register }]
      body: '{"name": "db", "backend": "127.0.0.1:$TOOL_PORT", "operations": [{"name": "drop"}]}'
  - name: register-a-value
    request:
      <<: [*register, *mismatch]
      body: '{"name": "db", "backend": "127.0.0.1:$TOOL_PORT", "allowed_values": {"table": ["C"]}}'
  - name: register-a-backend
    request: { <<: [*register, *mismatch], body: '{"name": "db", "backend": "127.0.0.1:1"}' }
sabotage:
  - { name: token-shown, breaks: no-token, postures: [open], use: { nobody: operator } }
