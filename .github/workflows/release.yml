name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  linux:
    runs-on: ${{ matrix.runner }}
    # Build on Debian 12, so that the binaries do not need a recent glibc.
    container: rust:1.95.0-bookworm
    timeout-minutes: 45
    strategy:
      matrix:
        include:
          - { arch: x86_64, runner: ubuntu-24.04 }
          - { arch: aarch64, runner: ubuntu-24.04-arm }
    steps:
      - uses: actions/checkout@v5
      - name: Check that the tag names this version
        run: grep --fixed-strings --line-regexp "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - run: make dist
      - run: make agent-linux
      - uses: actions/upload-artifact@v6
        with:
          name: dist-linux-${{ matrix.arch }}
          path: target/dist/*.tar.*
          if-no-files-found: error
      - uses: actions/upload-artifact@v6
        with:
          name: agent-${{ matrix.arch }}
          path: target/linux/lever-agent
          if-no-files-found: error

  macos:
    needs: linux
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      matrix:
        include:
          - { arch: x86_64, runner: macos-15-intel }
          - { arch: aarch64, runner: macos-15 }
    steps:
      - uses: actions/checkout@v5
      - uses: ./.github/actions/rust
      - uses: actions/download-artifact@v7
        with:
          name: agent-${{ matrix.arch }}
          path: target/linux
      - run: chmod +x target/linux/lever-agent
      - run: make dist LINUX_AGENT=target/linux/lever-agent
      - uses: actions/upload-artifact@v6
        with:
          name: dist-macos-${{ matrix.arch }}
          path: target/dist/*.tar.*
          if-no-files-found: error

  draft:
    needs: [linux, macos]
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v7
        with:
          pattern: dist-*
          merge-multiple: true
      - name: Draft the release
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          sha256sum -- *.tar.* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes ./*.tar.* SHA256SUMS
