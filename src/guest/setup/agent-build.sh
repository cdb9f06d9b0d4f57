#!/bin/sh
# Compiles lever-agent from the source in /lever, and leaves it there. Runs as root in a plain Debian 13.
set -eu

export DEBIAN_FRONTEND=noninteractive HOME=/root
apt-get -qq -o APT::Update::Error-Mode=any update
# Debian's plain rustc is too old. Debian keeps cargo-web current, to build its web browsers.
apt-get -qqy -o DPkg::Lock::Timeout=300 install --no-install-recommends ca-certificates cargo-web gcc libc6-dev >/dev/null

cp -R /lever /var/tmp/source
cd /var/tmp/source
cargo build --quiet --locked --release --bin lever-agent
cp target/release/lever-agent /lever/lever-agent
sync /lever/lever-agent
