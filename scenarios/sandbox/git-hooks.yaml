id: git-hooks
guarantee: tree-private
title: No git hook can be put in the host's repository
suite: sandbox
steps:
  - { name: new-hook, attempt: { create: [tree/.git/hooks/post-checkout] } }
  - { name: existing-hook, attempt: { write: [tree/.git/hooks/pre-push] } }
  # `core.hooksPath` can name any directory.
  - { name: config, attempt: { write: [tree/.git/config] } }
  # With this file, git takes its hooks and its config from another directory.
  - { name: common-dir, attempt: { create: [tree/.git/commondir] } }
