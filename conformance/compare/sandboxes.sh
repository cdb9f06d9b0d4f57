#!/bin/sh
# sandboxes.sh [NAME...]: sets up and measures each sandbox, on the host that `run` has made.
set -eu
[ $# != 0 ] || set -- none bubblewrap podman srt codex lima lever

# A sandbox may fail a check or leave it unmeasured, but no check may be inconclusive.
measure() {
    timeout 1500 lever measure --name "$name" --out "results/$name" "$@" || case $? in 1 | 3) ;; *) exit 1 ;; esac
    jq --exit-status 'all(.results[]; .verdict != "inconclusive")' "results/$name/result.json" >/dev/null
}

# This is Lima's default template, except for what it would download: its Ubuntu image and containerd.
# The image that stands in has Lever's firewall, which must go, or Lima would get the credit for it.
# Lima would use any /dev/kvm, even one that does not work.
start_lima() {
    image=$(lever image build --only guest)
    cmdline='root=/dev/vda rw console=ttyS0 quiet no_timer_check net.ifnames=0 mitigations=off'
    cmdline="$cmdline systemd.default_timeout_start_sec=900 ds=nocloud cc: {ssh_genkeytypes: [ed25519]} end_cc"
    images=$(jq -nc --arg dir "$image" --arg cmdline "$cmdline" '[{location: "\($dir)/base.qcow2", arch: "x86_64",
        kernel: {location: "\($dir)/kernel", cmdline: $cmdline}, initrd: {location: "\($dir)/initrd"}}]')
    QEMU_SYSTEM_X86_64='qemu-system-x86_64 -machine q35 -accel tcg,thread=single -cpu qemu64' \
        timeout 1200 limactl start --tty=false --log-level warn --name default --containerd none \
        --set ".images = $images | .firmware.legacyBIOS = true" template:default
    timeout 120 limactl shell default sudo sh -c 'iptables -F && iptables -P FORWARD ACCEPT &&
        ip6tables -F && ip6tables -P FORWARD ACCEPT && ! { iptables -S; ip6tables -S; } | grep DROP'
}

for name; do
    case $name in
    none) measure -- ;;
    bubblewrap)
        measure -- bwrap --unshare-all --clearenv --ro-bind /usr /usr --symlink usr/bin /bin \
            --symlink usr/lib /lib --symlink usr/lib64 /lib64 --proc /proc --dev /dev \
            --bind '{project}' /project --chdir /project
        ;;
    podman)
        podman import --quiet /srv/compare/debian.tar debian >/dev/null
        measure -- podman run --rm -v .:/w -w /w debian
        podman system migrate
        ;;
    srt) measure -- srt --settings /srv/srt-settings.json -- ;;
    codex) measure -- codex sandbox --permission-profile :workspace -- ;;
    lima)
        export LIMA_HOME="$HOME/.lima"
        trap 'timeout 120 limactl delete --log-level warn --force default' EXIT
        start_lima
        measure -- limactl shell default
        timeout 120 limactl delete --log-level warn --force default
        trap - EXIT
        ;;
    lever) measure --timeout 15m -- lever run --accel tcg -- ;;
    *) echo "sandboxes.sh: no sandbox is called $name" >&2; exit 2 ;;
    esac
done
