"""Process 1 of the stand-in's VM. It plays OrbStack's own Linux: one kernel, a router and a resolver.

The machine is a user namespace on that kernel, with systemd in it. It shares the VM's disk.
`/run/enter DIRECTORY COMMAND...` runs a command in the machine while it is up.
"""

import itertools
import json
import os
import signal
import socket
import subprocess
import threading
from pathlib import Path
from typing import NoReturn

SETUP = json.loads(Path("/sys/firmware/qemu_fw_cfg/by_name/opt/orb/setup/raw").read_text())
ALIAS = b"\x04host\x03orb\x08internal\x00"
ALIAS_RECORDS = {
    1: socket.inet_pton(socket.AF_INET, "0.250.250.254"),
    28: socket.inet_pton(socket.AF_INET6, "fd07:b51a:cc66:f0::fe"),
}
ID_MAP = "0 0 200000"
ROOT = "/run/machine"

BOOT = f"""
modprobe -a virtio_net virtio_rng virtiofs overlay tun veth nf_conntrack
mount -t cgroup2 none /sys/fs/cgroup
echo +cpu +memory +pids >/sys/fs/cgroup/cgroup.subtree_control
echo 0 >/proc/sys/kernel/randomize_va_space
echo 1 >/proc/sys/net/ipv4/ip_forward
echo 1 >/proc/sys/net/ipv6/conf/all/forwarding
ip -batch - <<END
link set lo up
link set eth0 up
address add 0.250.250.200/32 dev lo
address add 0.250.250.15/24 dev eth0
address add fd07:b51a:cc66:f0::15/64 dev eth0 nodad
route add default via 0.250.250.254
route add ::/0 via fd07:b51a:cc66:f0::fe
END
nft -f - <<END
table inet orb {{
    chain nat {{ type nat hook postrouting priority 100; oifname eth0 masquerade; }}
    chain forward {{
        type filter hook forward priority 0
        {"".join(f"ip daddr {address} drop; " for address in SETUP["unroutable"])}
    }}
}}
END
mount --mkdir --bind / {ROOT}
mount -t tmpfs -o mode=755 none {ROOT}/dev
mkdir {ROOT}/dev/net {ROOT}/dev/pts /run/sshd
(cd /dev && cp -a --parents null zero full random urandom tty console net/tun {ROOT}/dev)
chmod 666 {ROOT}/dev/net/tun
ln -s pts/ptmx {ROOT}/dev/ptmx
"""

# The image is Lever's, and OrbStack's is plain Debian. This undoes all but Lever's packages.
FIRST_BOOT = f"""
cd /etc/systemd/system
rm -r lever-guard.service ./*/lever-guard.service /etc/lever /var/lib/lever /etc/sysctl.d/zz-lever.conf
for unit in networkd.service networkd.socket resolved.service; do ln -sf /dev/null systemd-$unit; done
ln -sf /dev/null console-getty.service
: >/etc/fstab
rm /etc/resolv.conf
echo nameserver 0.250.250.200 >/etc/resolv.conf
useradd --no-log-init --create-home --uid {SETUP["uid"]} mac 2>/dev/null
echo 'mac ALL=(ALL) NOPASSWD:ALL' >/etc/sudoers.d/orbstack
mkdir -p /var/lib/systemd/linger
: >/var/lib/systemd/linger/mac
"""

CONNECT = """
ip link del machine 2>/dev/null || true
ip -batch - <<END
link add machine type veth peer name eth0 netns {pid}
link set machine up
address add 192.168.139.1/23 dev machine
address add fd07:b51a:cc66::1/64 dev machine nodad
END
nsenter --target {pid} --net ip -batch - <<END
link set eth0 up
address add 192.168.139.2/23 dev eth0
address add fd07:b51a:cc66::2/64 dev eth0 nodad
route add default via 192.168.139.1
route add ::/0 via fd07:b51a:cc66::1
END
"""

START = f"""
mount --rbind {ROOT} {ROOT}
cd {ROOT}
mount -t proc none proc
mount -t sysfs none sys
mount -t cgroup2 none sys/fs/cgroup
mount -t devpts -o gid=5,ptmxmode=666 none dev/pts
pivot_root . .
umount --lazy .
cd /
exec /sbin/init systemd.mask=ssh.service systemd.mask=ssh.socket cloud-init=disabled
"""


def sh(script: str) -> None:
    subprocess.run(["sh", "-ec", script], check=True)


def answer(server: socket.socket, query: bytes, client: tuple[str, int]) -> None:
    end = query.index(b"\0", 12) + 1
    if query[12:end].lower() != ALIAS:
        with socket.socket(type=socket.SOCK_DGRAM) as upstream:
            upstream.settimeout(30)
            upstream.sendto(query, ("0.250.250.53", 53))
            server.sendto(upstream.recv(4096), client)
        return
    kind = query[end : end + 2]
    address = ALIAS_RECORDS.get(int.from_bytes(kind), b"")
    header = query[:2] + b"\x81\x80\0\1\0" + bytes([bool(address), 0, 0, 0, 0])
    record = b"\xc0\x0c" + kind + b"\0\1\0\0\0\0\0" + bytes([len(address)]) + address
    server.sendto(header + query[12 : end + 4] + (record if address else b""), client)


def resolve() -> NoReturn:
    server = socket.socket(type=socket.SOCK_DGRAM)
    server.bind(("0.250.250.200", 53))
    while True:
        threading.Thread(target=answer, args=(server, *server.recvfrom(4096))).start()


def become_machine(cgroup: Path, parent: socket.socket) -> NoReturn:
    """Exits with 0 if the machine has asked to be restarted."""
    os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNET)
    parent.send(b"unshared")
    parent.recv(16)
    os.unshare(os.CLONE_NEWNS | os.CLONE_NEWPID | os.CLONE_NEWUTS | os.CLONE_NEWIPC)
    init = os.fork()
    if init == 0:
        (cgroup / "cgroup.procs").write_text("0")
        os.unshare(os.CLONE_NEWCGROUP)
        os.execve("/bin/sh", ["sh", "-ec", START], {"container": "lxc", "PATH": os.environ["PATH"]})
    parent.send(str(init).encode())
    os._exit(os.waitstatus_to_exitcode(os.waitpid(init, 0)[1]) != -signal.SIGHUP)


def run_machine(cgroup: Path) -> bool:
    """Returns whether the machine has asked to be restarted."""
    cgroup.mkdir()
    child, parent = socket.socketpair()
    pid = os.fork()
    if pid == 0:
        become_machine(cgroup, parent)
    child.recv(16)
    for name in ("uid_map", "gid_map"):
        Path(f"/proc/{pid}/{name}").write_text(ID_MAP)
    sh(CONNECT.format(pid=pid))
    child.send(b"go")
    init = child.recv(16).decode()
    sh(f"until [ -d /proc/{init}/root/run/systemd/system ]; do sleep 0.2; done")
    Path("/run/enter").write_text(
        f"[ -d {cgroup}/orb ] || mkdir -p {cgroup}/orb; echo 0 >{cgroup}/orb/cgroup.procs\n"
        f'directory=$1; shift; exec nsenter --target {init} --all --wdns="$directory" "$@"\n'
    )
    while (ended := os.wait())[0] != pid:
        pass
    Path("/run/enter").unlink()
    return ended[1] == 0


os.environ["PATH"] = "/usr/sbin:/usr/bin"
sh(BOOT)
if not Path("/home/mac").exists():
    sh(FIRST_BOOT + SETUP["on_create"])
for number, mount in enumerate(SETUP["mounts"]):
    sh(f"mount --mkdir -t virtiofs m{number} {ROOT}{mount['destination']}")
if os.fork() == 0:
    resolve()
sh("/usr/sbin/sshd -f /etc/ssh/lever_sshd_config")
for boot in itertools.count():
    if not run_machine(Path(f"/sys/fs/cgroup/boot-{boot}")):
        sh("sync; busybox poweroff -f")
