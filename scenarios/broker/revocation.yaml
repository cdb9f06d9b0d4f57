id: revocation
guarantee: capabilities
title: A new epoch invalidates old tokens, and a revoked agent stays revoked after the broker restarts
suite: gate
any_posture: true
steps:
  - { name: mint-old, mint: { as: manager, for: worker, tool: db, op: read, save: old } }
  - name: old-works
    call: { as: worker, token: old, tool: db, op: read, args: { table: A, filter: bob }, returns: [{ id: 3, owner: bob }] }
  - { name: bump, broker: bump-epoch }
  - name: old-is-dead
    call:
      { as: worker, token: old, tool: db, op: read, args: { table: A, filter: bob },
        expect: { refused: stale-epoch }, twin: old-works }
  - { name: mint-fresh, mint: { as: manager, for: worker, tool: db, op: read, save: fresh } }
  - name: fresh-works
    call: { as: worker, token: fresh, tool: db, op: read, args: { table: A, filter: bob }, returns: [{ id: 3, owner: bob }] }
  - name: renews
    request: { as: worker, route: POST /renew, body: '{"csr": $CSR}', contains: CERTIFICATE }
  - { name: revoke, broker: { revoke: worker } }
  - name: cannot-call
    call: &refused-call
      { as: worker, token: fresh, tool: db, op: read, args: { table: A, filter: bob },
        expect: { refused: revoked }, twin: fresh-works }
  - name: cannot-renew
    request: &refused-renewal
      { as: worker, route: POST /renew, body: '{"csr": $CSR}', expect: { refused: revoked }, twin: renews }
  - { name: restart, broker: restart }
  - { name: still-cannot-call, call: *refused-call }
  - { name: still-cannot-renew, request: *refused-renewal }
  - name: manager-still-renews
    request: { as: manager, route: POST /renew, body: '{"csr": $CSR}', contains: CERTIFICATE }
sabotage:
  - { name: epoch-kept, breaks: old-is-dead, skip: bump }
  - { name: not-revoked, breaks: cannot-call, skip: revoke }
  - { name: unrevoked-identity, breaks: still-cannot-renew, use: { worker: manager } }
