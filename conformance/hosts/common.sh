# shellcheck shell=bash
# Functions that the rehearsal hosts share. They run as root, in a private mount namespace.

: "${host:?}"
work=$PWD/target/hosts/$host
debian13=$PWD/target/hosts/debian13
mkdir -p "$work"

fail() {
    echo "FAILED: $*" >&2
    exit 1
}

# expect_exit CODE COMMAND...: checks the exit code, and saves the output for `expect_text`.
expect_exit() {
    local wanted=$1 code=0
    shift
    echo "+ $*"
    "$@" 2>&1 | tee "$work/printed" || code=$?
    [[ $code == "$wanted" ]] || fail "exit code $code, and not $wanted, from: $*"
}

expect_text() {
    local text flat
    flat=$(tr -s ' \n' ' ' <"$work/printed")
    for text; do [[ $flat == *"$text"* ]] || fail "the last command did not print: $text"; done
}

# expect_json FILE FILTER
expect_json() {
    jq --exit-status "$2" "$1" >/dev/null || fail "not true of $1: $2"
}

# expect_measured FILE: checks that no result is inconclusive, and that each skip has a reason.
expect_measured() {
    expect_json "$1" '.results | length > 0 and all(.verdict != "inconclusive" and (.verdict != "skipped" or .reason != null))'
}

# copy_on_write DIR...: mounts an overlay on each directory, so that changes vanish with this mount
# namespace.
copy_on_write() {
    local dir layer
    for dir; do
        layer=$work/layers$dir
        mount --mkdir -t tmpfs none "$layer"
        mkdir "$layer/upper" "$layer/work"
        mount -t overlay -o "lowerdir=$dir,upperdir=$layer/upper,workdir=$layer/work" none "$dir"
    done
}

private_etc() {
    local resolver hosts
    resolver=$(cat /etc/resolv.conf) hosts=$(cat /etc/hosts)
    copy_on_write /etc
    rm /etc/resolv.conf
    echo "$resolver" >/etc/resolv.conf
    echo "$hosts" >/etc/hosts
}

# Imitates Ubuntu 22.04, where none of the host's keys can verify Debian 13.
outdate_keyring() {
    copy_on_write /usr/share/keyrings
    rm -f /etc/apt/trusted.gpg /etc/apt/trusted.gpg.d/*
    cp --remove-destination /usr/share/keyrings/debian-archive-{removed-keys,keyring}.gpg
}

# Creates a user namespace that maps every id to itself, for `in_user_namespace`. The namespace has
# its own limits and binary formats, so the real host's settings do not change.
make_user_namespace() {
    unshare --user sleep infinity &
    namespace_holder=$!
    until [[ $(readlink "/proc/$!/ns/user") != "$(readlink /proc/self/ns/user)" ]]; do sleep 0.1; done
    echo 0 0 4294967295 >"/proc/$!/uid_map"
    echo 0 0 4294967295 >"/proc/$!/gid_map"
}

in_user_namespace() {
    nsenter --user --target "$namespace_holder" "$@"
}

new_home() {
    rm -rf "${work:?}/home"
    mkdir -p "$work/home/bin"
    cp "$PROGRAMS"/{lever,lever-agent,lever-tool-db} "$work/home/bin"
}

copy_image_to() {
    mkdir -p "$1/.cache/lever/images"
    cp -a --sparse=always "$IMAGE" "$1/.cache/lever/images"
}

# add_user UID GID: adds an ordinary user who has no sub-ids and cannot create user namespaces. Call
# `private_etc` first.
add_user() {
    uid=$1 gid=$2
    sed -i "/^[^:]*:[^:]*:$uid:/d" /etc/passwd
    echo "user:x:$uid:$gid::/mnt/user:/bin/sh" >>/etc/passwd
    echo 'user:*:20000::::::' >>/etc/shadow
    truncate --size 0 /etc/subuid /etc/subgid
    chown -R "$uid:$gid" "$work/home"
    mount -t tmpfs -o mode=755 none /mnt
    mount --mkdir --bind "$work/home" /mnt/user
    make_user_namespace
    in_user_namespace sh -c 'echo 0 >/proc/sys/user/max_user_namespaces'
}

as_user() {
    in_user_namespace setpriv --reuid "$uid" --regid "$gid" --clear-groups \
        env -i -C /mnt/user HOME=/mnt/user PATH=/mnt/user/bin:/usr/bin:/bin "$@"
}

# Connects this network namespace to a second namespace, `lan`, which has no other link. Lever then
# sees a host that is not sealed.
connect_to_lan() {
    mount --mkdir -t tmpfs none /run/netns
    ip netns add lan
    ip link set lo up
    local link
    for link in wifi vpn; do
        ip link add $link up type veth peer name $link netns lan
        ip -netns lan link set $link up
    done
    echo nameserver 127.0.0.1 >/etc/resolv.conf
    printf 'passwd: files\ngroup: files\nshadow: files\nhosts: files dns\n' >/etc/nsswitch.conf
}

# set_addresses LINK=ADDRESS/LENGTH...: replaces the host's addresses.
set_addresses() {
    local one
    ip address flush dev wifi scope global
    ip address flush dev vpn scope global
    for one; do
        if [[ $one == *:* ]]; then set -- nodad; else set --; fi
        ip address add "${one#*=}" dev "${one%=*}" "$@"
    done
}

# Builds a minimal Debian 13 with QEMU in $debian13, unless it exists.
build_debian13() {
    exec 9>"$debian13.lock"
    flock 9
    if [[ ! -d $debian13 ]]; then
        rm -rf "$debian13.new"
        mmdebstrap --quiet --variant=minbase --skip=check/signed-by --keyring="$PWD/src/host/backend/image" \
            --include=apparmor,git,iproute2,kmod,linux-image-amd64,openssh-client,qemu-system-x86,qemu-utils \
            trixie "$debian13.new"
        mv "$debian13.new" "$debian13"
    fi
    exec 9>&-
}
