#!/usr/bin/env python3
"""Measures the CPU of the egress proxy beside nginx as a stream proxy with ssl_preread.

Usage: bench/egress.py LEVER
"""

import json
import os
import shutil
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from sealing import seal

MIB = 1 << 20
NAME = "localhost"
CONNECTIONS = 3000
TRANSFER_MIB = 512
ROUNDS = 5
NGINX_CONFIG = f"""load_module /usr/lib/nginx/modules/ngx_stream_module.so;
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{}}
stream {{
    map $ssl_preread_server_name $server {{ {NAME} 127.0.0.1:443; }}
    server {{ listen 127.0.0.1:8001; ssl_preread on; proxy_half_close on; proxy_pass $server; }}
}}
"""


@dataclass
class Proxy:
    process: "subprocess.Popen[bytes]"
    port: int
    # What a client sends first: a TLS hello, after any line that names the host.
    opening: bytes

    def cpu_seconds(self) -> float:
        threads = Path(f"/proc/{self.process.pid}/task").iterdir()
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9

    def download(self, mib: int) -> None:
        with socket.create_connection(("127.0.0.1", self.port)) as client:
            client.sendall(self.opening + mib.to_bytes(2, "big"))
            total = 0
            while length := client.recv_into(BLOCK):
                total += length
        if total != mib * MIB + 1:
            raise RuntimeError(f"{total} bytes arrived")

    def cpu_for(self, connections: int, mib: int) -> float:
        before = self.cpu_seconds()
        for _ in range(connections):
            self.download(mib)
        return self.cpu_seconds() - before


def client_hello() -> bytes:
    sent = ssl.MemoryBIO()
    try:
        ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), sent, server_hostname=NAME).do_handshake()
    except ssl.SSLWantReadError:
        pass
    return sent.read()


BLOCK = bytearray(MIB)
HELLO = client_hello()


def serve(listener: socket.socket) -> None:
    """Answers each hello with one byte, and as many MiB as the two bytes after the hello ask for."""
    block = bytes(MIB)
    while True:
        with listener.accept()[0] as peer:
            request = peer.recv(len(HELLO) + 2, socket.MSG_WAITALL)
            peer.sendall(b"!")
            for _ in range(int.from_bytes(request[-2:], "big")):
                peer.sendall(block)


def start(stack: ExitStack, argv: list[str], port: int, opening: bytes, stdin: int | None = None) -> Proxy:
    proxy = Proxy(stack.enter_context(subprocess.Popen(argv, stdin=stdin)), port, opening)
    stack.callback(proxy.process.terminate)
    time.sleep(1)
    proxy.download(0)
    return proxy


def start_lever(stack: ExitStack, lever: str, names: int) -> Proxy:
    hosts = [f"{'*.' * (index % 2)}host{index}.example.org" for index in range(names - 1)] + [f"{NAME}:443"]
    openings = [{"hosts": host, "entry": f"private:{host}"} for host in hosts]
    rules = {"openings": openings, "denials": [], "closed_ports": []}
    state = Path(str(names)).resolve()
    state.mkdir()
    settings = {"version": 1, "port": 0, "build": "", "rules": rules, "variables": {}}
    (state / "egress-proxy.json").write_text(json.dumps(settings))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        argv = [lever, "serve-egress", str(state), "0"]
        return start(stack, argv, listener.getsockname()[1], f"{NAME}:443\n".encode() + HELLO, listener.fileno())


def compare(label: str, one: Proxy, other: Proxy, connections: int, mib: int, scale: float) -> None:
    rounds = [(one.cpu_for(connections, mib), other.cpu_for(connections, mib)) for _ in range(ROUNDS)]
    first, second = (statistics.median(costs) * scale for costs in zip(*rounds))
    ratio = statistics.median(b / a for a, b in rounds)
    print(f"{label:<56} {first:7.2f} {second:7.2f}, {ratio:.2f} times", flush=True)


def main() -> None:
    lever = str(Path(sys.argv[1]).resolve())
    seal()
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        os.chdir(directory)
        threading.Thread(target=serve, args=[socket.create_server(("127.0.0.1", 443))], daemon=True).start()
        Path("nginx.conf").write_text(NGINX_CONFIG)
        program = shutil.which("nginx") or "/usr/sbin/nginx"
        nginx = start(stack, [program, "-e", "stderr", "-p", directory, "-c", "nginx.conf"], 8001, HELLO)
        short, long = (start_lever(stack, lever, names) for names in (10, 10_000))
        compare("CPU seconds for a GiB: nginx, Lever", nginx, short, 1, TRANSFER_MIB, 1024 / TRANSFER_MIB)
        compare("CPU microseconds for a connection: nginx, Lever", nginx, short, CONNECTIONS, 0, 1e6 / CONNECTIONS)
        compare("CPU microseconds for a connection: 10 names, 10,000", short, long, CONNECTIONS, 0, 1e6 / CONNECTIONS)


main()
