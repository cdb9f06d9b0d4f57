name: OrbStack

# Manual only: it runs the chosen branch's code on a self-hosted machine.
on:
  workflow_dispatch:

permissions:
  contents: read

concurrency: orbstack

jobs:
  agent:
    runs-on: ubuntu-22.04-arm
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: make agent-linux
      - uses: actions/upload-artifact@v4
        with:
          name: agent
          path: target/linux/lever-agent
          if-no-files-found: error

  measure:
    needs: agent
    runs-on: [self-hosted, macOS, ARM64]
    timeout-minutes: 120
    env:
      LINUX_AGENT: ${{ github.workspace }}/target/linux/lever-agent
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          name: agent
          path: target/linux
      - run: chmod +x "$LINUX_AGENT"
      - uses: ./.github/actions/nightly
        with:
          backend: orbstack
