#!/bin/sh
# Installs git, which a private copy needs, in a stock guest that still has its network. Runs as root.
set -eu

if ! command -v git >/dev/null; then
    if [ -e /var/lib/lever/provisioned ]; then
        echo "this machine was made without git, which a private copy needs; run 'lever destroy' first" >&2
        exit 1
    fi
    export DEBIAN_FRONTEND=noninteractive
    dpkg --configure -a
    apt-get -q -o APT::Update::Error-Mode=any update
    apt-get -qy -o DPkg::Lock::Timeout=300 install --no-install-recommends git
fi
