id: llm-routes
guarantee: key-stays-on-host
title: The API key can be used only for inference
any_posture: true
steps:
  - { name: mint, mint: { as: worker, tool: llm, op: generate, save: llm } }
  - name: inference
    request:
      <<: &agent { as: worker, token: llm, headers: { authorization: Bearer $TOKEN } }
      route: POST /llm/v1/messages/count_tokens
      body: "{}"
      contains: the host's key alone
  - name: upload
    request:
      <<: [*agent, &refused { expect: { refused: llm-route-not-allowed }, twin: inference }]
      route: POST /llm/v1/files
  - { name: delete, request: { <<: [*agent, *refused], route: DELETE /llm/v1/files/file_1 } }
  - { name: batches, request: { <<: [*agent, *refused], route: POST /llm/v1/messages/batches } }
  - { name: dot-dot, request: { <<: [*agent, *refused], route: GET /llm/v1/models/../files } }
sabotage:
  # No config can allow another route, so this sabotage only shows that the step checks the reason code.
  - name: refused-for-another-reason
    breaks: upload
    steps: [{ name: end-the-token, broker: bump-epoch }]
