"""A bad network on loopback, between a client and a real server."""

import contextlib
import select
import socket
import socketserver
import threading
import time

SLOW_DOWN = b"<Error><Code>SlowDown</Code></Error>"


class Link(socketserver.ThreadingTCPServer):
    daemon_threads, block_on_close = True, False

    def __init__(self, port, tls=None):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.target, self.tls = port, tls
        self.refusals = self.stalls = 0
        """How many of the next connections get `503 SlowDown`, and how many no answer."""
        self.pause = 0
        """The seconds that each 64 KiB of a request take."""
        self.cut_after = None
        """The bytes after which each connection is dropped."""
        self.cuts = 0

    def handle_error(self, request, address):
        """Clients hang up, and refuse certificates."""


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        link, client = self.server, self.request
        if link.tls:
            client = link.tls.wrap_socket(client, server_side=True)
        if link.refusals:
            link.refusals -= 1
            client.recv(65536)
            head = (
                f"HTTP/1.1 503 Slow Down\r\nConnection: close\r\nContent-Length: {len(SLOW_DOWN)}"
            )
            client.sendall(head.encode() + b"\r\n\r\n" + SLOW_DOWN)
        elif link.stalls:
            link.stalls -= 1
            while client.recv(65536):
                pass
        else:
            with socket.create_connection(("127.0.0.1", link.target)) as server:
                self.relay(client, server)

    def relay(self, client, server):
        link, sent = self.server, 0
        while True:
            is_pending = link.tls and client.pending()
            ready = [client] if is_pending else select.select([client, server], [], [])[0]
            if not (data := ready[0].recv(65536)):
                return
            if ready[0] is client:
                time.sleep(link.pause * len(data) / 65536)
                server.sendall(data)
                continue
            client.sendall(data)
            sent += len(data)
            if link.cut_after and sent > link.cut_after:
                link.cuts += 1
                return


@contextlib.contextmanager
def link_to(port, tls=None):
    with Link(port, tls) as link:
        threading.Thread(target=link.serve_forever, args=(0.02,), daemon=True).start()
        yield link
        link.shutdown()
