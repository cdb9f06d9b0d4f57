#!/bin/sh
# Builds target/linux/lever-agent for this machine's architecture, for a release archive.
set -eu
cd "$(dirname "$0")/.."
mkdir -p target/linux

if [ "$(uname)" = Linux ]; then
    cargo build --locked --release --bin lever-agent
    built=target/release/lever-agent
else
    built=$(cargo run --locked --quiet -- image agent)
fi
install -m 755 "$built" target/linux/lever-agent
