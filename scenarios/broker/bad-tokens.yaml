id: bad-tokens
guarantee: capabilities
title: A call is refused if its token is another agent's, altered, expired or missing
any_posture: true
steps:
  - { name: mint, mint: { as: manager, for: worker, tool: db, op: read, constraints: { table: A }, save: good } }
  - { name: mint-other, mint: { as: manager, for: sibling, tool: db, op: read, save: siblings } }
  - { name: mint-expired, mint: { as: manager, for: worker, tool: db, op: read, ttl_seconds: 0, save: expired } }
  - { name: drop-constraint, alter: { token: good, claims: { c: null }, save: altered } }
  - name: works
    call: { as: worker, token: good, tool: db, op: read, args: { table: A, filter: bob }, returns: [{ id: 3, owner: bob }] }
  - name: works-for-its-holder
    call: { as: sibling, token: siblings, tool: db, op: read, args: { table: A, filter: bob }, returns: [{ id: 3, owner: bob }] }
  - name: another-agents
    call:
      { as: worker, token: siblings, tool: db, op: read, args: { table: A, filter: bob },
        expect: { refused: wrong-holder }, twin: works-for-its-holder }
  - name: altered
    call:
      { as: worker, token: altered, tool: db, op: read, args: { table: A, filter: bob },
        expect: { refused: bad-signature }, twin: works }
  - name: expired
    call:
      { as: worker, token: expired, tool: db, op: read, args: { table: A, filter: bob },
        expect: { refused: expired }, twin: works }
  - name: missing
    call: { as: worker, tool: db, op: read, args: { table: A, filter: bob }, expect: { refused: no-token }, twin: works }
sabotage:
  - { name: own-token, breaks: another-agents, use: { siblings: good } }
  - { name: unaltered-token, breaks: altered, use: { altered: good } }
  - { name: live-token, breaks: expired, use: { expired: good } }
