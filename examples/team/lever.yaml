# A manager and two workers, all shell scripts. They need no API key and no internet. See README.md.
name: team
backend: qemu
tree: workspace
egress: closed
#accel: tcg # uncomment this if the host has no KVM

manager:
  image: localhost/team
  command: [manager]
  prompt_file: owner.txt
  delegate: [{ tool: db, op: read, to: [reader-a, reader-b] }]

workers:
  - { name: reader-a, dir: readers/a, command: [reader] }
  - { name: reader-b, dir: readers/b, command: [reader] }

broker:
  tools:
    - name: db
      command: [lever-tool-db, -dsn, "file:ref.db"]
      backend: 127.0.0.1:3201
      operations: [{ name: read, params: [table, filter] }]
      allowed_values: { table: [A, B] }
