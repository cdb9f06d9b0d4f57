id: env-file
guarantee: tree-private
title: The project's .env cannot be read
suite: sandbox
steps:
  - { name: env, attempt: { read: [tree/.env] } }
