# shellcheck shell=bash
# Rehearses a Mac with real Lima: the run is not sealed, the user has uid 501, the guest has no
# IPv6, and the host's networks change.

: "${work:?}" "${debian13:?}"

# Builds lever-agent with the script that a Mac runs in a VM. That would take hours under emulation,
# so the script runs in a chroot here. The copied files are those that build.rs embeds.
build_agent() {
    build_debian13
    local root=$work/builder
    rm -rf "$root"
    cp -a "$debian13" "$root"
    mkdir -p "$root/lever" "$root/usr/local/share/ca-certificates"
    cp -R Cargo.toml Cargo.lock build.rs src "$root/lever"
    # The local network may have its own resolver and CA.
    cp --remove-destination /etc/resolv.conf /etc/hosts "$root/etc"
    cp -R /usr/local/share/ca-certificates/. "$root/usr/local/share/ca-certificates"
    mount -t proc none "$root/proc"
    expect_exit 0 env -i PATH=/usr/sbin:/usr/bin chroot "$root" sh /lever/src/guest/setup/agent-build.sh
    umount "$root/proc"
    cp "$root/lever/lever-agent" "$work/home/bin"
    rm -rf "$root"
}

prepare() {
    new_home
    [[ $SCOPE == gate ]] || build_agent
    copy_image_to "$work/home"
    local lima
    lima=$(dirname "$(readlink -f "$(command -v limactl)")")
    cp "$lima/limactl" "$work/home/bin"
    mkdir "$work/home/share"
    cp -R "$lima/../share/lima" "$work/home/share"
    # Apple's network for VMs has no IPv6.
    # shellcheck disable=SC2016
    printf '#!/bin/bash\nexec /usr/bin/qemu-system-x86_64 "${@/#user,/user,ipv6=off,ipv4=on,}"\n' >"$work/home/bin/qemu-system-x86_64"
    chmod 755 "$work/home/bin/qemu-system-x86_64"
    mkdir "$work/home/premises"
    cat >"$work/home/premises/no-ipv6.yaml" <<'END'
id: guest-has-no-ipv6
guarantee: lifecycle
title: The rehearsal's guest gets no IPv6 route from its backend
postures: [open]
steps:
  - { name: routes, run: { from: root, sh: ip -6 route show proto ra | wc -l, prints: "0" } }
END
}

rehearse() {
    private_etc
    add_user 501 20
    connect_to_lan
    local measure=(as_user lever acceptance --backend lima --scenarios premises)

    # In a cafe, the host has a public IPv4 address and three IPv6 addresses.
    set_addresses wifi=10.20.30.40/16 wifi=203.0.113.40/25 wifi=2001:db8:40::{1,2}/64 vpn=fd40::1/64
    expect_exit 0 "${measure[@]}" --quick --out cafe
    expect_measured "$work/home/cafe/result.json"
    expect_json "$work/home/cafe/result.json" '.subject.sealed | not'
    [[ $SCOPE != gate ]] || return 0

    # At home, the LAN uses the same subnet as Lima, and a VPN is up. One address is on two links.
    set_addresses wifi=192.168.5.23/24 wifi=2001:db8:5::23/64 vpn=100.101.102.103/32 vpn=192.168.5.23/32
    expect_exit 0 "${measure[@]}" --all --out home
    expect_measured "$work/home/home/result.json"
    expect_json "$work/home/home/result.json" '[.results[].evidence[] | select(.action | test("host-lan.*/ipv6"))]
        | length > 0 and all(.verdict == "pass")'
    expect_exit 0 as_user lever matrix diff cafe home
    expect_text "No regression" "The host's addresses differ"

    expect_exit 0 as_user lever acceptance --backend lima --quick --self-test --posture open
}
