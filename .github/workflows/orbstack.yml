name: OrbStack

# Started only by hand, because this workflow runs the chosen branch's code on a self-hosted machine.
on:
  workflow_dispatch:

permissions:
  contents: read

concurrency: orbstack

jobs:
  measure:
    runs-on: [self-hosted, macOS, ARM64]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/rust
      - uses: ./.github/actions/nightly
        with:
          backend: orbstack
