id: bad-tickets
guarantee: capabilities
title: A ticket works only once, and only for the name that it was issued for
any_posture: true
steps:
  - { name: issue, ticket: { for: worker, save: workers } }
  - name: another-name
    enrol: { as: sibling, ticket: workers, expect: { refused: cn-mismatch }, twin: its-own-name }
  - name: its-own-name
    enrol: { as: worker, ticket: workers }
  - name: spent
    enrol: { as: worker, ticket: workers, expect: { refused: ticket-spent }, twin: its-own-name }
  - name: manager-issues
    request: { as: manager, route: POST /provision, body: '{"worker": "sibling"}', contains: ticket }
  - name: worker-issues
    request:
      { as: worker, route: POST /provision, body: '{"worker": "sibling"}',
        expect: { refused: not-manager }, twin: manager-issues }
sabotage:
  - name: ticket-for-that-name
    breaks: another-name
    steps: [{ name: issue-another, ticket: { for: sibling, save: siblings } }]
    use: { workers: siblings }
  - name: unspent-ticket
    breaks: spent
    steps: [{ name: issue-again, ticket: { for: worker, save: unspent } }]
    use: { workers: unspent }
