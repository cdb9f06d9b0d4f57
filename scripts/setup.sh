#!/bin/sh
# setup.sh PART...: installs what is missing, on Debian or Ubuntu. Elsewhere it only says what is missing.
#   run    what `lever acceptance` needs      test   what the tests and the linters need
#   lima   Lima, and a user to run it         extra  nginx, Node.js and tmux, for benchmarks and the longer tests
set -eu
cd "$(dirname "$0")/.."
tools=$PWD/target/tools
PATH=$PATH:/usr/sbin:/sbin:$tools/bin

have() { command -v "$1" >/dev/null; }

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

debian() {
    have apt-get || { echo "This is not Debian or Ubuntu. Make sure that you have: $*" >&2; return; }
    for package; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" != installed ] || continue
        # All are named together: alone, qemu-system-x86 may remove a newer qemu-utils.
        as_root apt-get -qq update
        as_root env DEBIAN_FRONTEND=noninteractive apt-get -qqy install --no-install-recommends "$@" >/dev/null
        return
    done
}

conda_forge() {
    for conda in micromamba mamba conda; do
        have $conda || continue
        if [ -d "$tools/conda-meta" ]; then verb=install; else verb=create; fi
        $conda $verb --yes --quiet --prefix "$tools" --override-channels --channel conda-forge "$1" >/dev/null
        return
    done
    return 1
}

for part; do
    case $part in
    run)
        [ "$(uname)" != Linux ] || debian gcc libc6-dev ca-certificates qemu-system-x86 qemu-utils mmdebstrap \
            debian-archive-keyring fakeroot e2fsprogs uidmap iproute2 openssh-client
        ;;
    test)
        [ "$(uname)" != Linux ] || debian iptables nftables procps python3 shellcheck
        have cargo-nextest || conda_forge cargo-nextest || cargo install --debug --locked --root "$tools" cargo-nextest
        cargo fmt --version >/dev/null 2>&1 || rustup component add rustfmt
        cargo clippy --version >/dev/null 2>&1 || rustup component add clippy
        ;;
    lima)
        have limactl || conda_forge lima-vm ||
            { echo "Install Lima 2.0 or later, or micromamba so that this script can." >&2; exit 1; }
        [ "$(id -u)" != 0 ] || id lever-test >/dev/null 2>&1 || useradd --create-home lever-test
        ;;
    extra)
        have tmux || debian tmux
        have nginx || debian nginx-light
        have npm || debian nodejs npm
        ;;
    *) echo "setup.sh: no part is called $part" >&2; exit 2 ;;
    esac
done
