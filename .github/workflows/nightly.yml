name: Nightly

on:
  schedule:
    - cron: "23 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  kvm:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        backend: [qemu, lima]
    env:
      LEVER_REQUIRE_SEAL: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: Swatinem/rust-cache@v2
      - uses: lima-vm/lima-actions/setup@v1
        if: matrix.backend == 'lima'
      - uses: ./.github/actions/vm-host
      - uses: ./.github/actions/nightly
        with:
          backend: ${{ matrix.backend }}
          accel: kvm
      - name: Check that both runs were sealed, and used KVM
        run: |
          for run in all self-test; do
            jq --exit-status '.subject | .accel == "kvm" and .sealed' "target/nightly/$run/result.json"
          done
