name: CI

on:
  push:
    branches: ["**"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      LEVER_REQUIRE_SEAL: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/rust
      - uses: ./.github/actions/vm-host
      - run: make lint
      - run: make test-quick
      - run: make test
      - run: make test-up
      - run: make test-orbstack-gate

  macos:
    runs-on: macos-15
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/rust
      - run: cargo clippy --locked --all-targets --target aarch64-apple-darwin -- -D warnings
      - run: make build
