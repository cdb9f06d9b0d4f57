#!/bin/sh
# setup.sh PART...: installs what is missing, on Debian or Ubuntu. Elsewhere `lever doctor` names the packages.
#   run    what `lever acceptance` needs      test      what the tests and the linters need
#   lima   Lima, and a user to run it         extra     nginx, Node.js and tmux, for benchmarks and the longer tests
#   hosts  what the rehearsal hosts need      arm64     QEMU and a C compiler for arm64
#   cross  Rust for arm64 Linux and macOS     apparmor  on Ubuntu, offers to let LEVER make user namespaces
#   lint   cargo-deny, and a C++ compiler for fuzz/
#   user   under root, an ordinary user for the tests
#   compare  the sandboxes that `make compare` measures
set -eu
cd "$(dirname "$0")/.."
tools=$PWD/target/tools
PATH=$PATH:/usr/sbin:/sbin:$tools/bin

have() { command -v "$1" >/dev/null; }

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

debian() {
    have apt-get || { echo "This is not Debian or Ubuntu, whose packages would be: $*. See: lever doctor" >&2; return; }
    for package; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" != installed ] || continue
        # Install all the packages together: on its own, qemu-system-x86 may remove a newer
        # qemu-utils.
        as_root apt-get -qq update
        as_root env DEBIAN_FRONTEND=noninteractive apt-get -qqy install --no-install-recommends "$@" >/dev/null
        return
    done
}

ordinary_user() {
    [ "$(id -u)" != 0 ] || id lever-test >/dev/null 2>&1 || useradd --create-home lever-test
}

# conda_forge PREFIX PACKAGE...
conda_forge() {
    prefix=$1
    shift
    for conda in micromamba mamba conda; do
        have $conda || continue
        if [ -d "$prefix/conda-meta" ]; then verb=install; else verb=create; fi
        $conda $verb --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@" >/dev/null
        return
    done
    return 1
}

# Offers an AppArmor profile, which lifts Ubuntu's restriction on user namespaces for one program
# and survives a restart. The sysctl would lift the restriction for every program.
offer_apparmor_profile() {
    [ "$(cat /proc/sys/kernel/apparmor_restrict_unprivileged_userns 2>/dev/null)" = 1 ] && [ "$(id -u)" != 0 ] || return 0
    text=$("$1" doctor --apparmor-profile) || return 0
    file=/etc/apparmor.d/$(printf '%s\n' "$text" | sed -n 's/^profile \([^ ]*\) .*/\1/p')
    [ "$(cat "$file" 2>/dev/null)" != "$text" ] || return 0
    printf 'AppArmor keeps Lever from sealing its lab. This profile would allow that:\n\n%s\n\n' "$text" >&2
    answer=
    if [ -t 0 ]; then
        printf 'Install it as %s, with sudo? [y/N] ' "$file" >&2
        read -r answer || true
    fi
    case $answer in
    [Yy]*) printf '%s\n' "$text" | sudo tee "$file" >/dev/null && sudo apparmor_parser --replace "$file" ;;
    *) echo "To install it later: $1 doctor --apparmor-profile | sudo tee $file && sudo apparmor_parser --replace $file" >&2 ;;
    esac
}

for part; do
    case $part in
    run)
        if [ "$(uname -m)" = aarch64 ]; then qemu="qemu-system-arm"; else qemu="qemu-system-x86"; fi
        [ "$(uname)" != Linux ] || debian gcc libc6-dev ca-certificates $qemu qemu-utils mmdebstrap \
            fakeroot git e2fsprogs uidmap iproute2 openssh-client
        ;;
    test)
        [ "$(uname)" != Linux ] || debian iptables nftables procps python3 shellcheck bubblewrap
        have cargo-nextest || conda_forge "$tools" cargo-nextest || cargo install --debug --locked --root "$tools" cargo-nextest
        cargo fmt --version >/dev/null 2>&1 || rustup component add rustfmt
        cargo clippy --version >/dev/null 2>&1 || rustup component add clippy
        ;;
    lint)
        have cargo-deny || conda_forge "$tools" cargo-deny || cargo install --debug --locked --root "$tools" cargo-deny
        [ "$(uname)" != Linux ] || debian g++
        ;;
    lima)
        have limactl || conda_forge "$tools" lima-vm ||
            { echo "Install Lima 2.0 or later, or micromamba so that this script can." >&2; exit 1; }
        ordinary_user
        ;;
    user) ordinary_user ;;
    extra)
        have tmux || debian tmux
        have nginx || debian nginx-light
        [ -e /usr/lib/nginx/modules/ngx_stream_module.so ] || debian libnginx-mod-stream
        have npm || debian nodejs npm
        have curl || debian curl
        python3 -m pip --version >/dev/null 2>&1 || debian python3-pip
        ;;
    compare)
        debian podman crun slirp4netns bubblewrap socat ripgrep jq
        # sandbox-runtime needs Node.js 22. The comparison has its own copy, which any user can run.
        [ -e target/compare/tools/bin/node ] || conda_forge "$PWD/target/compare/tools" nodejs=22 ||
            { node -e 'process.exit(+(parseInt(process.versions.node) < 22))' &&
                install -D "$(command -v node)" target/compare/tools/bin/node; } ||
            { echo "Install Node.js 22 or later, or micromamba so that this script can." >&2; exit 1; }
        PATH=$PWD/target/compare/tools/bin:$PATH npm install --global --silent --prefix target/compare/tools \
            @anthropic-ai/sandbox-runtime @openai/codex
        # podman's image is built here, so that no registry is needed.
        [ -e target/compare/debian.tar ] || {
            as_root mmdebstrap --quiet --variant=essential stable target/compare/new.tar &&
                mv target/compare/new.tar target/compare/debian.tar
        }
        ;;
    hosts) debian debian-archive-keyring jq python3 sudo ;;
    arm64) debian qemu-system-arm qemu-user-static arch-test gcc-aarch64-linux-gnu libc6-dev-arm64-cross ;;
    cross)
        [ -d target/cross/conda-meta ] || rustup target add aarch64-unknown-linux-gnu aarch64-apple-darwin 2>/dev/null ||
            conda_forge "$PWD/target/cross" rust=1.94.0 rust-std-aarch64-unknown-linux-gnu rust-std-aarch64-apple-darwin ||
            { echo "Install rustup or micromamba, so that this script can get Rust for other targets." >&2; exit 1; }
        ;;
    apparmor) offer_apparmor_profile "${LEVER:-target/debug/lever}" ;;
    *) echo "setup.sh: no part is called $part" >&2; exit 2 ;;
    esac
done
