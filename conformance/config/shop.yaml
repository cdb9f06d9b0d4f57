name: shop
backend: lima
tree: workspace
egress: closed
cpus: 2
manager:
  image: localhost/agent
  prompt_file: prompt.md
  allow_ports: [5432]
  read_only: [policy]
  delegate: [{ tool: db, op: read, to: [worker] }]
workers:
  - { name: worker, dir: workers/worker, obtain: [] }
broker:
  llm_auth: api-key
  api_key_file: ~/key
  grant_ttl: 24h
  tools:
    - name: db
      command: [lever-tool-db, -dsn, "file:ref.db"]
      backend: 127.0.0.1:3201
      operations: [{ name: read, caveat_param: { table: table, filter: filter } }]
      allowed_values: { table: [A, B] }
    - { name: notes, external: true, gate: coarse, backend: "127.0.0.1:3300/mcp" }
security: { allowed_image_registries: [localhost], require_image_digest: false }
