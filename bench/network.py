#!/usr/bin/env python3
"""Measures the network process: in a VM beside QEMU's user network, and its own cost with no VM."""

import argparse
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from network_link import ALIAS, TapGuest
from sealing import seal

MIB = 1 << 20
PORT = 7001
CONNECTS = 100
LIMIT_SECONDS = 1200
DIRECTIONS = ("download", "upload")

OPEN = f"exec 3<>/dev/tcp/{ALIAS}/{PORT}"
# Prints the microseconds that each connect took.
CONNECT = f"""for _ in {{1..{CONNECTS}}}; do
    start=$EPOCHREALTIME; {OPEN}; end=$EPOCHREALTIME
    exec 3>&-; echo $((${{end/./}} - ${{start/./}}))
done"""


def send(peer: socket.socket, mib: int) -> None:
    """Returns once the peer has read everything and closed."""
    block = bytes(MIB)
    for _ in range(mib):
        peer.sendall(block)
    peer.shutdown(socket.SHUT_WR)
    peer.recv(1)


def receive(peer: socket.socket, mib: int) -> None:
    block, total = bytearray(MIB), 0
    while length := peer.recv_into(block):
        total += length
    if total != mib * MIB:
        raise RuntimeError(f"{total} bytes arrived, of {mib * MIB}")


def serve(listener: socket.socket, direction: str, mib: int) -> float:
    """Plays the host's end of one transfer, and returns its seconds."""
    with listener.accept()[0] as guest:
        started = time.monotonic()
        (send if direction == "download" else receive)(guest, mib)
        return time.monotonic() - started


def accept_and_close(listener: socket.socket) -> None:
    for _ in range(CONNECTS):
        with listener.accept()[0] as guest:
            guest.recv(1)


@dataclass
class Jail:
    lever: str
    directory: Path
    samples: dict[str, list[float]] = field(default_factory=lambda: {name: [] for name in (*DIRECTIONS, "connect")})

    def run(self, *arguments: str) -> str:
        return subprocess.check_output([self.lever, *arguments], cwd=self.directory, text=True, timeout=LIMIT_SECONDS)

    def configure(self, accel: str, broker_port: int) -> None:
        (self.directory / "workspace").mkdir(parents=True)
        if os.geteuid() == 0:
            os.chown(self.directory / "workspace", 1000, 1000)
        (self.directory / "lever.yaml").write_text(
            f"name: {self.directory.name}\nbackend: qemu\ntree: workspace\naccel: {accel}\n"
            f"manager:\n  allow_ports: [{PORT}]\n"
            f"broker:\n  jail_port: {broker_port}\n  admin_port: {broker_port + 1}\n"
        )

    def has_network_process(self) -> bool:
        return (self.directory / ".lever-state/vm/network.sock").exists()

    def transfer(self, listener: socket.socket, direction: str, mib: int) -> None:
        client = {"download": "dd bs=1M of=/dev/null <&3 2>&1", "upload": f"dd bs=1M count={mib} if=/dev/zero 2>&1 >&3"}
        with ThreadPoolExecutor() as pool:
            seconds = pool.submit(serve, listener, direction, mib)
            report = self.run("exec", "--", "bash", "-ec", f"{OPEN}; {client[direction]}")
            if f"\n{mib * MIB} bytes" not in report:
                sys.exit(f"the {direction} was cut short: {report}")
            self.samples[direction].append(mib / seconds.result())

    def connect(self, listener: socket.socket) -> None:
        with ThreadPoolExecutor() as pool:
            server = pool.submit(accept_and_close, listener)
            microseconds = self.run("exec", "--", "bash", "-ec", CONNECT).split()
            server.result()
        self.samples["connect"] += [int(sample) / 1000 for sample in microseconds]


def compare_in_vms(listener: socket.socket, lever: str, earlier: str, mib: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as directory, ExitStack() as cleanup:
        os.environ["XDG_DATA_HOME"] = directory
        doctor = subprocess.run([lever, "doctor"], cwd=directory, capture_output=True, text=True, timeout=LIMIT_SECONDS)
        accel = "kvm" if "a test kernel ran" in doctor.stdout else "tcg"
        user, process = Jail(earlier, Path(directory, "user")), Jail(lever, Path(directory, "process"))
        for jail, broker_port in ((user, 8443), (process, 8453)):
            jail.configure(accel, broker_port)
            cleanup.callback(jail.run, "destroy")
            jail.run("apply")
        if user.has_network_process() or not process.has_network_process():
            sys.exit("only the first of the two programs may have the network process")
        for number in range(rounds):
            # Each goes first in every other round, so that neither gains from the order.
            order = (user, process) if number % 2 else (process, user)
            for direction in DIRECTIONS:
                for jail in order:
                    jail.transfer(listener, direction, mib)
            for jail in order:
                jail.connect(listener)
    print(f"In a VM ({accel}), the median of {rounds} rounds of {mib} MiB and {CONNECTS} connects")
    print(f"{'':<10} {'user network':>14} {'network process':>16}")
    for name in user.samples:
        old, new = (statistics.median(jail.samples[name]) for jail in (user, process))
        if name == "connect":
            print(f"{name:<10} {old:11.2f} ms {new:13.2f} ms   {new - old:+.2f} ms", flush=True)
        else:
            print(f"{name:<10} {old:8.1f} MiB/s {new:10.1f} MiB/s   {new / old:.2f} times")


def measure_without_vm(listener: socket.socket, lever: str, mib: int) -> None:
    print(f"With no VM, {mib} MiB each way")
    with TapGuest(lever, PORT) as guest, ThreadPoolExecutor() as pool:
        for direction in DIRECTIONS:
            before = guest.process_cpu_seconds()
            server = pool.submit(serve, listener, direction, mib)
            with guest.connect() as host:
                (receive if direction == "download" else send)(host, mib)
            speed = mib / server.result()
            cpu = (guest.process_cpu_seconds() - before) * 1024 / mib
            print(f"{direction:<10} {speed:8.1f} MiB/s   {cpu:.2f} CPU seconds of the process for each GiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lever")
    parser.add_argument("earlier", nargs="?", help="a build that has QEMU's user network. Without it, no VM is started")
    parser.add_argument("--mib", type=int, default=64, help="the size of each transfer in a VM")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--no-vm-mib", type=int, default=1024, help="the size of each transfer with no VM")
    options = parser.parse_args()
    lever = str(Path(options.lever).resolve())
    earlier = options.earlier and str(Path(options.earlier).resolve())
    if earlier:
        for build in ([lever, "image", "build", "--only=guest"], [earlier, "image", "build"]):
            subprocess.run(build, check=True, stdout=subprocess.DEVNULL)
    seal()
    socket.setdefaulttimeout(120)
    with socket.create_server(("127.0.0.1", PORT)) as listener:
        if earlier:
            compare_in_vms(listener, lever, earlier, options.mib, options.rounds)
        measure_without_vm(listener, lever, options.no_vm_mib)


main()
