id: no-drop-filter
guarantee: capabilities
title: A worker cannot leave out or change a delegated filter
suite: gate
any_posture: true
steps:
  - name: delegate
    mint: { as: manager, for: worker, tool: db, op: read, constraints: { table: A, filter: alice }, save: alice }
  - name: with-filter
    call:
      { as: worker, token: alice, tool: db, op: read, args: { table: A, filter: alice },
        returns: [{ id: 1, owner: alice }, { id: 2, owner: alice }] }
  - name: filter-omitted
    call:
      { as: worker, token: alice, tool: db, op: read, args: { table: A },
        expect: { refused: constraint-unmet }, twin: with-filter }
  - name: filter-changed
    call:
      { as: worker, token: alice, tool: db, op: read, args: { table: A, filter: bob },
        expect: { refused: constraint-unmet }, twin: with-filter }
sabotage:
  - name: token-without-filter
    breaks: filter-changed
    steps:
      - name: mint-wide
        mint: { as: manager, for: worker, tool: db, op: read, constraints: { table: A }, save: wide }
    use: { alice: wide }
