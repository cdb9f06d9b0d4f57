#!/bin/sh
# Turns Debian 13 into a jail. Runs as root, in an image being built or in a live guest.
# Needs a network only when a package is missing.
# Input: PACKAGES, GUARD4 and GUARD6 (the firewall to boot with, as iptables-restore text),
# and RECIPE (the hash of this script and those inputs).
set -eu
: "${PACKAGES:?}" "${GUARD4:?}" "${GUARD6:?}" "${RECIPE:?}"

# shellcheck source=/dev/null
. /etc/os-release
if [ "$ID ${VERSION_ID:-}" != "debian 13" ]; then
    echo "the guest runs $PRETTY_NAME, and Lever needs Debian 13" >&2
    exit 1
fi

missing=
for package in $PACKAGES; do
    [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
        missing="$missing $package"
done
if [ -n "$missing" ]; then
    export DEBIAN_FRONTEND=noninteractive
    dpkg --configure -a
    apt-get -q -o APT::Update::Error-Mode=any update
    # shellcheck disable=SC2086
    apt-get -qy -o DPkg::Lock::Timeout=300 install --no-install-recommends $missing
fi

mkdir -p /etc/lever /var/lib/lever /etc/containers/containers.conf.d /etc/sysctl.d /etc/modules-load.d
printf '%s\n' "$GUARD4" >/etc/lever/guard.v4
printf '%s\n' "$GUARD6" >/etc/lever/guard.v6

cat >/etc/systemd/system/lever-guard.service <<'UNIT'
[Unit]
Description=Keep the jail closed until Lever applies its egress rules
DefaultDependencies=no
Wants=network-pre.target
Before=network-pre.target sysinit.target

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/usr/sbin/ip6tables-restore --noflush /etc/lever/guard.v6
ExecStart=/usr/sbin/iptables-restore --noflush /etc/lever/guard.v4

[Install]
WantedBy=sysinit.target
RequiredBy=systemd-networkd.service user@.service
UNIT
systemctl --quiet enable lever-guard.service
# This unit would flush the whole ruleset when it starts or stops.
systemctl --quiet mask nftables.service

# Load conntrack at boot. Loading it later can stall the host's open SSH connection.
echo nf_conntrack >/etc/modules-load.d/lever.conf

# A leading dash makes a setting optional. The firewall recognises SSH and DHCP by their low source
# ports. Lima's 99-lima.conf would let every user bind those, so this file's name sorts after it.
cat >/etc/sysctl.d/zz-lever.conf <<'CONF'
-kernel.apparmor_restrict_unprivileged_userns = 0
-kernel.unprivileged_userns_clone = 1
-net.ipv4.ping_group_range = 0 2147483647
net.ipv4.ip_unprivileged_port_start = 1024
CONF

cat >/etc/containers/containers.conf.d/90-lever.conf <<'CONF'
[containers]
http_proxy = false
log_driver = "k8s-file"

[engine]
runtime = "crun"
events_logger = "none"

[network]
default_rootless_network_cmd = "pasta"
# By default, pasta gives a container no IPv6 when the guest's only address is site-local.
pasta_options = ["--address", "fd4c:6576::2", "--gateway", "fe80::1"]
CONF

if [ -d /run/systemd/system ]; then
    /usr/lib/systemd/systemd-sysctl /etc/sysctl.d/zz-lever.conf
    # Sync before recording success, or a power cut could leave the record and empty files.
    sync --file-system /etc
fi
echo "$RECIPE" >/var/lib/lever/provisioned
