id: constraint-values
guarantee: capabilities
title: A constraint pins the exact text of the top-level argument that the config maps it to
any_posture: true
steps:
  # The config maps the key `note` to the argument `id`, and allows only `inbox` for `folder`.
  - { name: mint, mint: { as: worker, tool: notes, op: write, constraints: { note: "10" }, save: ten } }
  - name: number
    call:
      <<: &write { as: worker, token: ten, tool: notes, op: write }
      args: { id: 10, folder: inbox }
      returns: done
  - name: another-spelling
    call:
      <<: [*write, &unmet { expect: { refused: constraint-unmet }, twin: number }]
      args: { id: 10.0, folder: inbox }
  - { name: unmapped-name, call: { <<: [*write, *unmet], args: { note: 10, id: 11, folder: inbox } } }
  - { name: in-a-list, call: { <<: [*write, *unmet], args: { id: [10], folder: inbox } } }
  - name: unlisted-value
    call:
      <<: [*write, &unlisted { expect: { refused: value-not-allowed }, twin: number }]
      args: { id: 10, folder: archive }
  - { name: listed-argument-omitted, call: { <<: [*write, *unlisted], args: { id: 10 } } }
sabotage:
  - name: token-without-the-constraint
    breaks: another-spelling
    postures: [open]
    steps: [{ name: mint-wide, mint: { as: worker, tool: notes, op: write, save: wide } }]
    use: { ten: wide }
