"""A network on loopback that can hold chosen requests back."""

import contextlib
import socket
import socketserver
import threading
from urllib.parse import urlsplit


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(self.server.target) as target:
            threading.Thread(target=self.copy, args=(target, self.request, None), daemon=True).start()
            self.copy(self.request, target, self.server.mark)

    def copy(self, source, sink, mark):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                if mark and mark in data:
                    self.server.passes.wait(60)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def delaying(url, mark):
    """Relays its own `url` to this one. Bytes that hold `mark` wait while its event `passes` is clear."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Relay) as server:
        server.daemon_threads, server.target, server.mark = True, ("127.0.0.1", urlsplit(url).port), mark
        server.url, server.passes = f"http://127.0.0.1:{server.server_address[1]}", threading.Event()
        server.passes.set()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
