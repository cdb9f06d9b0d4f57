"""forward.py ADDRESS QEMU_PID: makes the machine's TCP listeners appear on the host, as OrbStack does by default.

The script runs in the machine's directory, and exits when that QEMU exits.
"""

import select
import socket
import subprocess
import sys
from pathlib import Path

ENTER = ["ssh", "-F", "ssh.config", "-T", "guest", "sh", "/run/enter", "/"]
LISTENING = "0A"


def listening_ports() -> set[int]:
    command = [*ENTER, "cat", "/proc/net/tcp", "/proc/net/tcp6"]
    table = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300).stdout
    rows = [line.split() for line in table.splitlines()]
    return {int(row[1].split(":")[1], 16) for row in rows if row[3] == LISTENING}


def main(address: str, qemu: str) -> None:
    servers: dict[int, socket.socket] = {}
    while Path(f"/proc/{qemu}/cwd").exists():
        ports = {port for port in listening_ports() if port >= 1024}
        for port in servers.keys() - ports:
            servers.pop(port).close()
        for port in ports - servers.keys():
            servers[port] = socket.create_server((address, port))
        for server in select.select(list(servers.values()), [], [], 2)[0]:
            with server.accept()[0] as client:
                port = server.getsockname()[1]
                subprocess.Popen([*ENTER, "busybox", "nc", "127.0.0.1", str(port)], stdin=client, stdout=client)


main(*sys.argv[1:])
