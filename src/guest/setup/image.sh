#!/bin/sh
# Makes a fresh Debian root bootable by the qemu and lima backends. Runs as root inside that root.
set -eu

echo lever >/etc/hostname
printf '127.0.0.1 localhost lever\n::1 localhost\n' >/etc/hosts
ln -sf ../run/systemd/resolve/stub-resolv.conf /etc/resolv.conf
echo '/dev/vda / ext4 defaults,noatime,x-systemd.growfs 0 0' >/etc/fstab
rm -f /etc/ssh/ssh_host_*
: >/etc/machine-id
mkdir -p /lever /etc/systemd/resolved.conf.d
usermod --shell /bin/sh root

printf '[Resolve]\nLLMNR=no\nMulticastDNS=no\nFallbackDNS=\n' >/etc/systemd/resolved.conf.d/lever.conf
cat >/etc/systemd/network/80-lever.network <<'CONF'
[Match]
Driver=virtio_net

[Network]
DHCP=ipv4

[IPv6AcceptRA]
UseDNS=no
CONF

# Under the qemu backend both SSH keys come from QEMU's firmware table and are read for each
# connection, so neither the disk nor a boot snapshot holds a jail's keys.
cat >/etc/ssh/lever_sshd_config <<'CONF'
HostKey /sys/firmware/qemu_fw_cfg/by_name/opt/lever/host_key/raw
AuthorizedKeysFile /sys/firmware/qemu_fw_cfg/by_name/opt/lever/authorized_key/raw
AllowUsers root
AuthenticationMethods publickey
DisableForwarding yes
MaxSessions 64
UsePAM no
LogLevel ERROR
CONF
cat >/etc/systemd/system/lever-ssh.socket <<'UNIT'
[Unit]
ConditionKernelCommandLine=lever.qemu

[Socket]
ListenStream=0.0.0.0:22
Accept=yes
NoDelay=yes

[Install]
WantedBy=sockets.target
UNIT
cat >/etc/systemd/system/lever-ssh@.service <<'UNIT'
[Unit]
CollectMode=inactive-or-failed

[Service]
ExecStart=-/usr/sbin/sshd -i -f /etc/ssh/lever_sshd_config
StandardInput=socket
KillMode=process
UNIT
echo 'd /run/sshd 0755 root root' >/etc/tmpfiles.d/lever.conf

systemctl --quiet enable lever-ssh.socket systemd-networkd.service systemd-resolved.service
systemctl --quiet mask apt-daily.timer apt-daily-upgrade.timer dpkg-db-backup.timer e2scrub_all.timer \
    e2scrub_reap.service fstrim.timer getty@tty1.service getty-static.service serial-getty@ttyS0.service \
    podman-auto-update.timer podman-auto-update.service podman-restart.service podman.socket podman.service \
    podman-clean-transient.service netavark-dhcp-proxy.socket netavark-dhcp-proxy.service

# Each process and each module slows the boot, most of all under emulation. So leave out what a VM
# with a fixed set of virtio devices does not need.
systemctl --quiet mask modprobe@.service dev-hugepages.mount sys-fs-fuse-connections.mount sys-kernel-config.mount \
    sys-kernel-debug.mount sys-kernel-tracing.mount proc-sys-fs-binfmt_misc.automount ldconfig.service
for unit in binfmt firstboot hwdb-update journal-catalog-update network-generator networkd-persistent-storage \
    random-seed remount-fs sysusers tmpfiles-setup-dev-early udev-load-credentials update-done; do
    systemctl --quiet mask "systemd-$unit.service"
done
rm -r /etc/systemd/user/sockets.target.wants
mkdir -p /etc/systemd/system-generators /etc/systemd/user-generators /etc/modprobe.d
for generator in getty gpt-auto hibernate-resume rc-local run ssh system-update sysv tpm2; do
    ln -s /dev/null "/etc/systemd/system-generators/systemd-$generator-generator"
done
ln -s /dev/null /etc/systemd/system-generators/podman-system-generator
ln -s /dev/null /etc/systemd/user-generators/podman-user-generator
ln -s /dev/null /etc/systemd/user-generators/systemd-xdg-autostart-generator
printf 'blacklist %s\n' cfg80211 lpc_ich pcspkr powernow_k8 psmouse serio_raw >/etc/modprobe.d/lever.conf
mkdir -p /etc/systemd/system/systemd-udev-trigger.service.d
cat >/etc/systemd/system/systemd-udev-trigger.service.d/lever.conf <<UNIT
[Service]
ExecStart=
ExecStart=-udevadm trigger --action=add --prioritized-subsystem=net,block \
$(printf -- '--subsystem-match=%s ' amba block cpu input misc net pci platform virtio virtio-ports)
UNIT
