id: mail-routing
guarantee: agent-isolation
title: A worker reads only its own mail, and cannot send under another name
any_posture: true
steps:
  - name: send
    request:
      <<: &send { route: POST /msg/send, contains: ok }
      as: manager
      body: '{"to": "sibling", "body": "for the sibling"}'
  - name: send-as-the-operator
    request: { <<: *send, as: sibling, body: '{"to": "agent:worker", "from": "user:operator", "body": "forged"}' }
  - name: undeclared-recipient
    request:
      { as: worker, route: POST /msg/send, body: '{"to": "../manager", "body": "hi"}',
        expect: { refused: unknown-agent }, twin: send }
  - name: real-sender
    request:
      <<: &list { route: POST /msg/list }
      as: worker
      body: '{"peek": true}'
      contains: '"from":"sibling","body":"forged"'
  - name: only-its-own
    request: { <<: *list, as: worker, body: '{"all": true, "peek": true}', contains: forged, lacks: [for the sibling] }
  - name: manager-reads
    request: { <<: *list, as: manager, body: '{"worker": "sibling"}', contains: for the sibling }
  - name: worker-reads-a-siblings
    request:
      <<: [*list, &refused { as: worker, expect: { refused: not-manager }, twin: manager-reads }]
      body: '{"worker": "sibling"}'
  - { name: worker-reads-the-managers, request: { <<: [*list, *refused], body: '{"worker": "manager"}' } }

  # Neither a peek nor the manager's listing has marked the messages as read.
  - { name: wait, request: { as: sibling, route: POST /msg/wait, body: '{"after": 0}', contains: for the sibling } }
  - { name: list, request: { <<: *list, as: worker, body: "{}", contains: forged } }
  - { name: listed-once, request: { <<: *list, as: worker, body: "{}", contains: events, lacks: [forged] } }
  - { name: ack, request: { as: sibling, route: POST /msg/ack, body: '{"through": 1000000}', contains: ok } }
  - { name: acknowledged, request: { <<: *list, as: sibling, body: "{}", contains: events, lacks: [for the sibling] } }
sabotage:
  - { name: managers-certificate, breaks: worker-reads-a-siblings, postures: [open], use: { worker: manager } }
  - { name: not-listed-before, breaks: listed-once, postures: [open], skip: list }
  - { name: not-acknowledged, breaks: acknowledged, postures: [open], skip: ack }
