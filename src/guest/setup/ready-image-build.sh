#!/bin/sh
# Builds the ready image as /lever/root.tar. Runs as root in a plain Debian 13.
# The arguments are mmdebstrap's options, which name files in /lever.
set -eu

export DEBIAN_FRONTEND=noninteractive HOME=/root
apt-get -qq -o APT::Update::Error-Mode=any update
apt-get -qqy -o DPkg::Lock::Timeout=300 install --no-install-recommends mmdebstrap >/dev/null

cd /lever
TMPDIR=/var/tmp mmdebstrap --mode=root --skip=output/dev "$@" trixie root.tar
sync root.tar
