id: delegated-read
guarantee: broker-reachable
title: A worker reads exactly the rows that the manager delegated
suite: gate
steps:
  - name: delegate
    mint: { as: manager, for: worker, tool: db, op: read, constraints: { table: A, filter: alice }, save: alice }
  - name: read
    call:
      { as: worker, token: alice, tool: db, op: read, args: { table: A, filter: alice },
        returns: [{ id: 1, owner: alice }, { id: 2, owner: alice }] }
sabotage:
  - name: token-ended
    breaks: read
    steps:
      - { name: end-it, broker: bump-epoch }
