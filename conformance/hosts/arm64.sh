# shellcheck shell=bash
# Rehearses arm64 Linux. The three programs are built for arm64, `lever` runs under user-mode
# emulation, and the guest is arm64. The host's Debian keyring is out of date, and gpg is installed.

: "${work:?}"
# The header of an arm64 ELF file, and the mask of the bits that binfmt_misc compares.
MAGIC='\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\xb7\x00'
MASK='\xff\xff\xff\xff\xff\xff\xff\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff'

become_arm64() {
    copy_on_write /usr/lib
    mkdir -p /usr/lib/aarch64-linux-gnu
    ln -sf /usr/aarch64-linux-gnu/lib/*.so* /usr/lib/aarch64-linux-gnu
    ln -sf aarch64-linux-gnu/ld-linux-aarch64.so.1 /usr/lib
    make_user_namespace
    mkdir -p "$work/bin"
    cp --remove-destination "$PROGRAMS"/{lever,lever-agent,lever-tool-db} "$work/bin"
}

# Runs the arm64 `lever`. Since Linux 6.7, a user namespace can have its own binfmt_misc.
lever() {
    # shellcheck disable=SC2016
    local register='mount -t binfmt_misc none /proc/sys/fs/binfmt_misc && printf %s "$0" >/proc/sys/fs/binfmt_misc/register'
    in_user_namespace unshare --mount sh -c "$register && exec \"\$@\"" ":arm64:M::$MAGIC:$MASK:/usr/bin/qemu-aarch64-static:F" \
        env -i PATH=/usr/sbin:/usr/bin HOME="$work" LEVER_REQUIRE_SEAL=1 "$work/bin/lever" "$@"
}

prepare() {
    become_arm64
    private_etc
    outdate_keyring
    expect_exit 0 lever image build --only guest
}

rehearse() {
    become_arm64
    expect_exit 0 lever acceptance --quick --out "$work/out"
    expect_measured "$work/out/result.json"
    expect_json "$work/out/result.json" '.subject | .arch == "aarch64" and (.guest_kernel | endswith("arm64"))'
}
