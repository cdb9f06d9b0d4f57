#!/bin/sh
# cross.sh TARGET CARGO_COMMAND [ARG...]: runs Cargo on Linux for another target, and installs Rust
# for that target if needed. For macOS, Cargo can check and lint but cannot link.
set -eu
cd "$(dirname "$0")/.."
target=$1 command=$2
shift 2

if [ ! -d "$(rustc --print target-libdir --target "$target")" ]; then
    scripts/setup.sh cross
    [ ! -d "target/cross/lib/rustlib/$target" ] || PATH=$PWD/target/cross/bin:$PATH
fi
case $target in
aarch64-unknown-linux-gnu) export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc ;;
# The C sources need Apple's headers. A check links nothing, so skip compiling them.
aarch64-apple-darwin) export CC_aarch64_apple_darwin=true AR_aarch64_apple_darwin=true ;;
esac
# Cargo searches ~/.cargo/bin for clippy before the PATH, unless the PATH includes that directory.
# So put the directory last on the PATH.
PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
exec cargo "$command" --locked --target "$target" --target-dir target/foreign "$@"
