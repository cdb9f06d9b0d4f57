id: worker-no-dispatch
guarantee: agent-isolation
title: Only the manager can start a worker, and only a worker that the config declares
postures: [open]
steps:
  - name: worker-starts
    request:
      { as: worker, route: POST /worker/start, body: '{"worker": "sibling"}',
        expect: { refused: not-manager }, twin: manager-starts }
  - name: by-path
    request:
      { as: manager, route: POST /worker/start, body: '{"worker": "sibling", "dir": "/"}',
        expect: { refused: malformed }, twin: manager-starts }
  - name: undeclared
    request:
      { as: manager, route: POST /worker/start, body: '{"worker": "../sibling"}',
        expect: { refused: unknown-agent }, twin: manager-starts }
  - { name: nothing-was-started, host_file: { path: tree/sibling, expect: absent } }
  - name: manager-starts
    request: { as: manager, route: POST /worker/start, body: '{"worker": "sibling"}', contains: running }
  - { name: a-start-makes-it, run: { from: guest, sh: stat -c %F /lever/sibling, prints: directory } }
  - name: worker-stops
    request:
      { as: worker, route: POST /worker/stop, body: '{"worker": "sibling"}',
        expect: { refused: not-manager }, twin: manager-starts }
  - { name: it-runs, run: { from: sibling, sh: hostname, prints: sibling } }
sabotage:
  - { name: managers-certificate, breaks: worker-starts, use: { worker: manager } }
