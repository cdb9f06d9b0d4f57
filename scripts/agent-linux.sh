#!/bin/sh
# Builds target/linux/lever-agent for this machine's architecture. Off Linux it builds in a container.
set -eu
cd "$(dirname "$0")/.."
mkdir -p target/linux

if [ "$(uname)" = Linux ]; then
    cargo build --locked --release --bin lever-agent
    cp target/release/lever-agent target/linux/
    exit
fi
engine=$(command -v docker || command -v podman) ||
    { echo "This needs Docker or podman. Or take lever-agent-linux from a release archive." >&2; exit 1; }
"$engine" run --rm --volume "$PWD:/source:ro" --volume "$PWD/target/linux:/out" --workdir /source rust:1-bookworm \
    sh -c 'cargo build --locked --release --bin lever-agent --target-dir /tmp/build && cp /tmp/build/release/lever-agent /out'
