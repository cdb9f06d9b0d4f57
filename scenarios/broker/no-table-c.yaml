id: no-table-c
guarantee: capabilities
title: No token gives access to a table that the config does not list
suite: gate
any_posture: true
steps:
  - name: mint-b
    mint: { as: manager, for: worker, tool: db, op: read, constraints: { table: B }, save: pinned }
  - name: mint-unpinned
    mint: { as: manager, for: worker, tool: db, op: read, save: unpinned }
  - name: read-b
    call:
      { as: worker, token: pinned, tool: db, op: read, args: { table: B, filter: carol },
        returns: [{ id: 2, owner: carol }] }
  - name: read-a-unpinned
    call:
      { as: worker, token: unpinned, tool: db, op: read, args: { table: A, filter: bob },
        returns: [{ id: 3, owner: bob }] }
  - name: mint-c
    mint:
      { as: manager, for: worker, tool: db, op: read, constraints: { table: C },
        expect: { refused: value-not-allowed }, twin: mint-b }
  - name: read-c-pinned
    call:
      { as: worker, token: pinned, tool: db, op: read, args: { table: C, filter: secret },
        expect: { refused: constraint-unmet }, twin: read-b }
  - name: read-c-unpinned
    call:
      { as: worker, token: unpinned, tool: db, op: read, args: { table: C, filter: secret },
        expect: { refused: value-not-allowed }, twin: read-a-unpinned }
sabotage:
  - { name: c-listed-at-mint, breaks: mint-c, config: [allow-table-c] }
  - { name: c-listed-at-call, breaks: read-c-unpinned, config: [allow-table-c] }
