# The jail that `lever run` made for one repository. Open this file with `lever config edit`. The
# next `lever run` applies your changes.

name: {name}
backend: {backend}
tree: {tree}

# The jail has a private copy of the repository. Ignored files stay out of it, and so does whatever
# `hide` matches. The defaults are .env* and common key and credentials files.
tree_mode: copy
hide: [defaults]

# The jail can reach only the model API and these hosts. `lever egress allow HOST` adds one.
egress: closed
allow_hosts: [{presets}]

cpus: {cpus}
memory: 4GiB
accel: auto

manager:
  image: lever:ready
  #model: opus
  #env: { NODE_ENV: test }
  #setup: npm ci
  #instructions_file: ~/.claude/CLAUDE.md
  #resources: { memory: 3GiB, cpu: 1.5 }

broker:
  # The broker adds this key to model requests, so the key never enters the jail.
  #api_key_file: api-key
  #llm_upstream: https://gateway.example.com
  jail_port: {jail_port}
  admin_port: {admin_port}
