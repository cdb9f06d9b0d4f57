name: Install Rust
description: Installs a pinned Rust version, because new lints in a newer version could fail an unchanged commit
runs:
  using: composite
  steps:
    - shell: bash
      run: |
        rustup toolchain install 1.95.0 --profile minimal --component clippy,rustfmt --no-self-update
        echo RUSTUP_TOOLCHAIN=1.95.0 >> "$GITHUB_ENV"
    - uses: Swatinem/rust-cache@v2
