id: revoked-delegator
guarantee: capabilities
title: Revoking the manager ends the tokens that it delegated and the tickets that it asked for
any_posture: true
steps:
  - { name: delegate, mint: { as: manager, for: worker, tool: notes, op: read, save: delegated } }
  - { name: obtain, mint: { as: worker, tool: notes, op: read, save: own } }
  - { name: issue, ticket: { for: sibling, save: first } }
  - { name: issue-another, ticket: { for: sibling, save: second } }
  - { name: token-works, call: { as: worker, token: delegated, tool: notes, op: read, returns: done } }
  - { name: ticket-works, enrol: { as: sibling, ticket: first } }
  - { name: revoke, broker: { revoke: manager } }
  - name: delegated-token
    call:
      { as: worker, token: delegated, tool: notes, op: read, expect: { refused: delegator-revoked }, twin: token-works }
  - name: unused-ticket
    enrol: { as: sibling, ticket: second, expect: { refused: delegator-revoked }, twin: ticket-works }
  - { name: own-token-still-works, call: { as: worker, token: own, tool: notes, op: read, returns: done } }
sabotage:
  - { name: not-revoked, breaks: delegated-token, postures: [open], skip: revoke }
