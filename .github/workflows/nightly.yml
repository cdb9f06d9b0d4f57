name: Nightly

on:
  schedule:
    - cron: "23 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

env:
  LIMA_VERSION: v2.1.3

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
      - uses: actions/checkout@v5
      - uses: ./.github/actions/rust
      - uses: lima-vm/lima-actions/setup@v1
        if: matrix.backend == 'lima'
        with:
          version: ${{ env.LIMA_VERSION }}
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

  # GitHub's arm64 runners may have no KVM. Check first, so that kvm-arm64 then shows as skipped, not passed.
  arm64-has-kvm:
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 5
    outputs:
      answer: ${{ steps.look.outputs.answer }}
    steps:
      - id: look
        run: if [ -c /dev/kvm ]; then echo answer=yes >> "$GITHUB_OUTPUT"; fi

  kvm-arm64:
    needs: arm64-has-kvm
    if: needs.arm64-has-kvm.outputs.answer == 'yes'
    runs-on: ubuntu-24.04-arm
    timeout-minutes: 180
    env:
      LEVER_REQUIRE_SEAL: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/rust
      - uses: ./.github/actions/vm-host
      - uses: ./.github/actions/nightly
        with:
          backend: qemu
          accel: kvm

  suites:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        target:
          - test-mutants
          - test-agents
          - test-run-all
          - test-recovery
          - test-daily
          - test-network
          - test-upgrade
          - test-orbstack
          - compare
          - test-host HOST=kvm
          - test-host HOST=restricted
          - test-host HOST=mac
          - test-host HOST=orbstack
          - test-host HOST=arm64
    steps:
      - uses: actions/checkout@v5
        with:
          # test-upgrade builds the first release from the git history.
          fetch-depth: 0
      - uses: ./.github/actions/rust
      - uses: lima-vm/lima-actions/setup@v1
        if: matrix.target == 'test-host HOST=mac' || matrix.target == 'compare'
        with:
          version: ${{ env.LIMA_VERSION }}
      - uses: ./.github/actions/vm-host
      - run: make ${{ matrix.target }}
