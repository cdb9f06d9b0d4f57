# shellcheck shell=bash
# Rehearses a host with working KVM: a minimal Debian 13 in an emulated VM that has AMD's
# virtualization extensions and no network.

: "${work:?}" "${debian13:?}"

prepare() {
    build_debian13
}

rehearse() {
    local root=$work/root
    rm -rf "$root" "$work/disk" "$work/result.json"
    cp -al "$debian13" "$root"
    cp --remove-destination "$PROGRAMS"/{lever,lever-agent,lever-tool-db} "$root/usr/local/bin"
    copy_image_to "$root/home/user"
    chown -R 1000:1000 "$root/home/user"
    # Restore the modification times that mke2fs rounds, or Lever would hash the image at every
    # check.
    find "$root/home/user" -type f -printf 'touch -d @%T@ /home/user/%P\n' >"$root/restore-times"
    cat >"$root/rehearse" <<'INIT'
#!/bin/sh
export PATH=/usr/local/bin:/usr/sbin:/usr/bin
sh /restore-times
modprobe kvm_amd
groupadd --force --system kvm
useradd --uid 1000 --groups kvm user
chown root:kvm /dev/kvm && chmod 660 /dev/kvm
setpriv --reuid user --regid user --init-groups env -i -C /home/user HOME=/home/user PATH=/usr/local/bin:/usr/bin \
    lever acceptance --quick --accel kvm --out out
echo "exit code $?"
sync
echo b >/proc/sysrq-trigger
INIT
    chmod 755 "$root/rehearse"
    mke2fs -q -t ext4 -d "$root" "$work/disk" 8G
    rm -r "$root"

    # Use one CPU, because emulated virtualization crashes the kernel with two. Raise the priority,
    # because with less than a whole core the inner guest spends most of its time on timer
    # interrupts.
    expect_exit 0 nice -n -15 qemu-system-x86_64 -nodefaults -display none -no-reboot -serial stdio -machine q35 -smp 1 -m 4096 \
        -accel tcg -cpu qemu64,+svm,+npt,+ssse3,+sse4.1,+sse4.2,+popcnt,+pdpe1gb \
        -drive "file=$work/disk,format=raw,if=virtio,cache=unsafe" -device virtio-rng-pci \
        -kernel "$debian13/vmlinuz" -initrd "$debian13/initrd.img" \
        -append 'root=/dev/vda rw console=ttyS0 quiet mitigations=off panic=-1 init=/rehearse' </dev/null
    expect_text "exit code 0"
    debugfs -R "dump /home/user/out/result.json $work/result.json" "$work/disk"
    rm "$work/disk"
    expect_measured "$work/result.json"
    expect_json "$work/result.json" '.subject.accel == "kvm" and .subject.sealed and all(.results[]; .verdict == "pass")'
}
