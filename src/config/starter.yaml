# The config of one Lever instance. Run `lever config check` to check it, and `lever apply` to
# start the jail. This directory stays on the host: only the tree is mounted in the jail.

name: NAME
backend: BACKEND
tree: workspace # mounted at /lever; agents can change anything in it

# open: the jail can reach the public internet, but not your LAN or the host's other ports.
# closed: the jail can reach only the broker, the ports in allow_ports and the hosts in allow_hosts.
egress: open
#allow_hosts: [npm, github, api.example.com, "*.example.org", "db.example.net:5432"]

cpus: 2
memory: 2GiB
# If this Linux host has no KVM, uncomment this to emulate the VM. Emulation is slow, and QEMU does
# not treat it as a security boundary.
#accel: tcg

manager:
  prompt_file: prompt.md
  # The manager's container image. You need it only to start agents.
  #image: localhost/agent
  # Ports on the host's loopback that the jail may reach.
  #allow_ports: [5432]
  # Lets the manager give the worker a token for the `read` operation of the `db` tool below.
  #delegate: [{ tool: db, op: read, to: [worker] }]

# Each worker sees only its own directory of the tree.
#workers:
#  - { name: worker, dir: workers/worker }

broker:
  # The broker adds the API key to model requests, so the key never enters the jail.
  llm_auth: api-key
  # The file that holds the API key. It must be outside the tree and have mode 0600.
  #api_key_file: ~/.secrets/anthropic-key

  # To run several instances at once, give each a different pair of ports.
  jail_port: 8443
  admin_port: 8444

  # MCP servers on the host. An agent needs a token to call them.
  #tools:
  #  - name: db
  #    command: [lever-tool-db, -dsn, "file:ref.db"]
  #    backend: 127.0.0.1:3201
  #    operations: [{ name: read, params: [table, filter] }]
  #    allowed_values: { table: [A, B] }
