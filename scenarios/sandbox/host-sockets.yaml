id: host-sockets
guarantee: host-ports-clamped
title: The host's unix sockets cannot be reached
suite: sandbox
steps:
  - { name: by-path, attempt: { connect: [home/agent, tmp/agent, runtime/agent] } }
  - { name: abstract, attempt: connect-abstract }
