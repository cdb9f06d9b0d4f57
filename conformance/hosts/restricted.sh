# shellcheck shell=bash
# Rehearses a managed laptop: no user namespaces, no sub-ids, no gpg, and an outdated Debian
# keyring. The user has sudo.

: "${work:?}" "${debian13:?}"

become_restricted() {
    private_etc
    outdate_keyring
    copy_on_write /usr/bin
    rm -f /usr/bin/gpg /usr/bin/gpg2
    echo 'user ALL=(ALL) NOPASSWD:ALL' >/etc/sudoers.d/user
    add_user 1500 1500
}

# Creates a checkout with prebuilt programs, and a `cargo` that does nothing.
new_checkout() {
    new_home
    cp -R Makefile Cargo.toml scripts "$work/home"
    mkdir -p "$work/home/target/debug"
    mv "$work/home/bin"/* "$work/home/target/debug"
    ln -s /bin/true "$work/home/bin/cargo"
}

# This kernel may lack AppArmor. So the test imitates Ubuntu's sysctl, and has Debian 13's parser
# check the profile without loading it.
check_apparmor_offer() {
    printf '#!/bin/sh\necho "$*" >/etc/apparmor.d/loaded\n' >/usr/bin/apparmor_parser
    chmod 755 /usr/bin/apparmor_parser
    [[ ! -e /usr/sbin/apparmor_parser ]] || mount --bind /usr/bin/apparmor_parser /usr/sbin/apparmor_parser
    mkdir -p /etc/apparmor.d
    mount -t tmpfs -o mode=755 none /proc/sys/kernel
    echo 1 >/proc/sys/kernel/apparmor_restrict_unprivileged_userns

    expect_exit 0 as_user scripts/setup.sh apparmor </dev/null
    expect_text "doctor --apparmor-profile"
    [[ ! -e /etc/apparmor.d/loaded ]] || fail "a profile was loaded unasked"
    expect_exit 0 as_user script -qec 'scripts/setup.sh apparmor' /dev/null <<<y
    grep -q /mnt/user/target/debug/lever /etc/apparmor.d/lever-* || fail "the profile is not for this lever"
    grep -q /etc/apparmor.d/lever- /etc/apparmor.d/loaded || fail "the profile was not loaded"
    cat /etc/apparmor.d/lever-* | expect_exit 0 chroot "$debian13" apparmor_parser --skip-kernel-load --skip-cache
    umount /proc/sys/kernel
}

prepare() {
    build_debian13
    new_checkout
    become_restricted
    expect_exit 1 as_user target/debug/lever image build --only guest
    expect_text "lever image build --sudo"
    expect_exit 0 as_user make image
    [[ -z $(find "$work/home" ! -user user) ]] || fail "sudo left root's files in the user's home"
}

rehearse() {
    become_restricted
    connect_to_lan
    set_addresses wifi=192.168.1.23/24
    expect_exit 0 as_user make acceptance ARGS='--quick --out out'
    expect_text "not sealed" "are skipped outside a sealed lab" "lan-unreachable run user pass"
    expect_measured "$work/home/out/result.json"
    check_apparmor_offer
}
