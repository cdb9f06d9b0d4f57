# One Lever instance. `lever config check` checks this file, and `lever apply` starts the jail.
# This directory stays on the host. Only the tree is mounted.

name: NAME
backend: BACKEND
tree: workspace # mounted at /lever, where agents can change all of it

# open: the public internet, but not the LAN or this machine's ports.
# closed: only the broker and allow_ports.
egress: open

cpus: 2
memory: 2GiB
# Without KVM, the qemu backend needs your consent to emulate, which is slower and isolates less.
#accel: tcg

manager:
  prompt_file: prompt.md
  # Needed only to start agents.
  #image: localhost/agent
  # Ports on this machine's loopback that the jail may reach.
  #allow_ports: [5432]
  # Lets the manager hand the worker a token for one operation of the tool below.
  #delegate: [{ tool: db, op: read, to: [worker] }]

# A worker sees only its own directory of the tree.
#workers:
#  - { name: worker, dir: workers/worker }

broker:
  # The broker adds the key to model requests, so it never enters the jail.
  llm_auth: api-key
  # A file with mode 0600, outside the tree.
  #api_key_file: ~/.secrets/anthropic-key

  # Instances that run at the same time each need their own two ports.
  jail_port: 8443
  admin_port: 8444

  # MCP servers on this machine, which agents can call only with a token.
  #tools:
  #  - name: db
  #    command: [lever-tool-db, -dsn, "file:ref.db"]
  #    backend: 127.0.0.1:3201
  #    operations: [{ name: read, params: [table, filter] }]
  #    allowed_values: { table: [A, B] }
