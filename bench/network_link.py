"""Runs the network process with no VM. A network namespace with a TAP device plays the guest."""

import ctypes
import fcntl
import json
import os
import socket
import struct
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Thread

ALIAS = "10.0.2.2"
MTU = 65520
NOBODY = 65534
CLONE_NEWNET, TUNSETIFF, IFF_TAP, IFF_NO_PI = 0x40000000, 0x400454CA, 0x2, 0x1000


class TapGuest:
    """A guest that may reach one port of the host's loopback."""

    def __init__(self, lever: str, port: int) -> None:
        self.port = port
        self.link, theirs = socket.socketpair()
        self.link.settimeout(None)
        ids = (NOBODY, NOBODY) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
        with (
            theirs,
            tempfile.TemporaryDirectory() as directory,
            socket.create_server(f"{directory}/control", family=socket.AF_UNIX) as control,
            socket.create_server(("127.0.0.1", 0)) as ssh,
            socket.socket(socket.AF_UNIX) as client,
        ):
            descriptors = [theirs.fileno(), control.fileno(), ssh.fileno()]
            arguments = map(str, (*descriptors, *ids))
            self.process = subprocess.Popen([lever, "serve-network", *arguments], pass_fds=descriptors, env={})
            client.connect(f"{directory}/control")
            rules = {"posture": "closed", "ports": [port], "exceptions": []}
            client.sendall(json.dumps({"set-rules": rules}).encode() + b"\n")
            client.makefile().readline()
        # A network namespace belongs to a thread, so this one thread does the guest's work.
        self.inside = ThreadPoolExecutor(1)
        self.tap = self.inside.submit(create_tap).result()
        for pump in (self.pump_to_link, self.pump_to_tap):
            Thread(target=pump, daemon=True).start()

    def __enter__(self) -> "TapGuest":
        return self

    def __exit__(self, *_: object) -> None:
        self.link.shutdown(socket.SHUT_RDWR)
        self.process.wait(timeout=60)

    def connect(self) -> socket.socket:
        return self.inside.submit(socket.create_connection, (ALIAS, self.port)).result()

    def process_cpu_seconds(self) -> float:
        """The process's time in user space and in the kernel."""
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def pump_to_link(self) -> None:
        with suppress(ConnectionError):
            while frame := os.read(self.tap, MTU + 14):
                self.link.sendall(len(frame).to_bytes(4, "big") + frame)

    def pump_to_tap(self) -> None:
        with suppress(ConnectionError), self.link.makefile("rb") as reader:
            while length := reader.read(4):
                os.write(self.tap, reader.read(int.from_bytes(length, "big")))


def create_tap() -> int:
    """Moves the calling thread into a new network namespace, and gives that the guest's address."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")
    tap = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", b"eth0", IFF_TAP | IFF_NO_PI))
    batch = f"link set eth0 address 52:54:00:12:34:56 mtu {MTU} up\naddress add 10.0.2.15/24 dev eth0\n"
    subprocess.run(["ip", "-batch", "-"], input=batch, text=True, check=True)
    return tap
