"""A small HTTP proxy on a unix socket, and a relay to it for use inside a sandbox.

proxy.py POLICY SOCKET [COMMAND...]  serves, and logs each host to SOCKET.log, while COMMAND runs
proxy.py relay SOCKET COMMAND...     runs COMMAND with http_proxy leading to SOCKET
"""

import contextlib
import os
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from urllib.parse import urlsplit

policy, path, *command = sys.argv[1:]


def join(one: socket.socket, other: socket.socket) -> None:
    with one, other:
        while True:
            source = select.select([one, other], [], [])[0][0]
            if not (data := source.recv(4096)):
                return
            (other if source is one else one).sendall(data)


def relay(client: socket.socket) -> None:
    upstream = socket.socket(socket.AF_UNIX)
    upstream.connect(path)
    join(client, upstream)


def proxy(client: socket.socket) -> None:
    if not (request := client.recv(4096)):
        return
    method, target, *_ = request.decode().split()
    url = urlsplit(target if method == "GET" else f"//{target}")
    host = url.hostname or ""
    with open(f"{path}.log", "a") as log:
        print(host, file=log)
    if policy == "grant-and-drop":
        client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
    elif policy == "want-login":
        client.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
    elif policy == "allow" or (policy == "allow-names" and host.endswith(".test")):
        upstream = socket.create_connection((host, url.port), timeout=5)
        if method == "GET":
            upstream.sendall(request)
        else:
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        join(client, upstream)
    else:
        client.sendall(b"HTTP/1.1 403 Forbidden\r\n\r\n")


def serve(listener: socket.socket, handle: Callable[[socket.socket], None]) -> None:
    def handle_one(client: socket.socket) -> None:
        with client, contextlib.suppress(OSError):
            handle(client)

    while True:
        threading.Thread(target=handle_one, args=[listener.accept()[0]], daemon=True).start()


if policy == "relay":
    server = socket.create_server(("127.0.0.1", 3128))
    os.environ["http_proxy"] = "http://127.0.0.1:3128"
else:
    server = socket.create_server(path, family=socket.AF_UNIX)
threading.Thread(target=serve, args=[server, relay if policy == "relay" else proxy], daemon=bool(command)).start()
sys.exit(subprocess.call(command) if command else threading.Event().wait())
