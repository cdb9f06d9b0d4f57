id: no-self-path
guarantee: capabilities
title: A worker gets a token only from the manager
suite: gate
any_posture: true
steps:
  - name: manager-delegates
    mint: { as: manager, for: worker, tool: db, op: read, constraints: { table: A }, save: delegated }
  - name: delegation-works
    call:
      { as: worker, token: delegated, tool: db, op: read, args: { table: A, filter: bob },
        returns: [{ id: 3, owner: bob }] }
  - name: for-itself
    mint:
      { as: worker, tool: db, op: read, constraints: { table: A },
        expect: { refused: no-grant }, twin: manager-delegates }
  - name: for-a-sibling
    mint:
      { as: worker, for: sibling, tool: db, op: read, constraints: { table: A },
        expect: { refused: no-grant }, twin: manager-delegates }
sabotage:
  - { name: worker-may-obtain, breaks: for-itself, config: [grant-worker] }
  - { name: worker-may-delegate, breaks: for-a-sibling, config: [grant-worker] }
