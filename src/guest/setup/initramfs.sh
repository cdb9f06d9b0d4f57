#!/bin/sh
# Builds the image's initramfs, which only loads modules and mounts the disk. Runs as root inside
# the image. It leaves /boot/lever-kernel and /boot/lever-initrd.
set -eu

version=$(ls /usr/lib/modules)
cp "/boot/vmlinuz-$version" /boot/lever-kernel
cd "$(mktemp -d)"
mkdir dev modules root
cp /usr/bin/busybox .

# add LIST MODULE...: copies the modules and their dependencies, and lists them in the order in which
# to load them. They are uncompressed, because the kernel is slow to decompress them under emulation.
add() {
    list=$1
    shift
    modprobe --set-version "$version" --show-depends --all "$@" >depends
    while read -r verb path _; do
        name=$(basename "$path" .xz)
        if [ "$verb" = insmod ] && [ ! -e "modules/$name" ]; then
            ./busybox xzcat "$path" >"modules/$name"
            echo "$name" >>"$list"
        fi
    done <depends
    rm depends
}
add common virtio_pci virtio_blk virtio_net virtio_rng virtiofs qemu_fw_cfg ext4 autofs4 button evdev overlay tun veth \
    nft_compat xt_conntrack xt_tcpudp ipt_REJECT ip_tables
add lima virtio_scsi sr_mod isofs 9p 9pnet_virtio

cat >init <<'INIT'
#!/busybox sh
/busybox mount -t devtmpfs -o nosuid,mode=755 udev /dev
load() {
    # A module fails to load if the CPU lacks what it needs. Another one then does its work.
    while read -r name; do /busybox insmod "/modules/$name" 2>/dev/null; done <"$1"
}
load /common
until [ -b /dev/vda ]; do /busybox sleep 0.05; done
/busybox mount -t ext4 -o noatime /dev/vda /root || exit
/busybox mount -t proc -o nosuid,nodev,noexec proc /root/proc
/busybox mount -t sysfs -o nosuid,nodev,noexec sysfs /root/sys
/busybox mount -t tmpfs -o nosuid,nodev,mode=755,size=20% tmpfs /root/run
read -r arguments </root/proc/cmdline
case $arguments in *lever.qemu*) ;; *) load /lima ;; esac
next=/sbin/init
case $arguments in *" init="*) next=${arguments#* init=} ;; esac
/busybox mount --move /dev /root/dev
exec /busybox switch_root /root "${next%% *}" "$@"
INIT
chmod 755 init .
find . | ./busybox cpio -o -H newc >/boot/lever-initrd
rm -r "$PWD"
