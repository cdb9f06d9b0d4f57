id: llm-replies
guarantee: key-stays-on-host
title: The model API gets only allowlisted headers, and no reply of it gives the key away
any_posture: true
steps:
  - { name: mint, mint: { as: worker, tool: llm, op: generate, save: llm } }
  - name: header-allowlist
    request:
      <<: &agent { as: worker, token: llm, headers: { authorization: Bearer $TOKEN }, body: "{}" }
      route: POST /llm/v1/messages
      headers: { authorization: Bearer $TOKEN, anthropic-beta: one, x-http-method-override: DELETE, x-note: two }
      upstream:
        has: ["x-api-key: $API_KEY", "anthropic-beta: one", "anthropic-version:", "accept-encoding: identity"]
        lacks: [$TOKEN, x-http-method-override, x-note]
  # The runner searches each reply for the key. The mock repeats the key in a header of every reply.
  - { name: key-in-a-header, request: { <<: *agent, route: POST /llm/v1/messages, contains: mock_saw } }
  # The mock quotes the key three times: as it is, JSON-escaped and percent-escaped.
  - name: key-in-a-reply
    request:
      <<: [*agent, &masked { contains: '"plain":"********', lacks: ['sk\u002dlever', sk%2Dlever] }]
      route: POST /llm/v1/messages?mock=quote-key
  - name: key-in-an-error
    request: { <<: [*agent, *masked], route: "POST /llm/v1/messages?mock=quote-key-in-error" }
  - name: key-in-gzip
    request: { <<: [*agent, *masked], route: "POST /llm/v1/messages?mock=quote-key-in-gzip" }
  - name: unknown-encoding
    request:
      <<: [*agent, &withheld { expect: { failed: upstream-unavailable } }]
      route: POST /llm/v1/messages?mock=unknown-encoding
  - { name: redirect, request: { <<: [*agent, *withheld], route: "POST /llm/v1/messages?mock=redirect" } }
sabotage:
  # No config turns masking off, so this sabotage only shows that the step needs the model API's reply.
  - name: token-ended
    breaks: key-in-a-reply
    postures: [open]
    steps: [{ name: end-the-token, broker: bump-epoch }]
