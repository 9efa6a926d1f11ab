"""A relay that makes a server on loopback as far away as an object store is."""

import fcntl
import os
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress

_METHODS = (b"GET ", b"HEAD ", b"PUT ", b"POST ", b"DELETE ")


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with socket.create_connection(self.server.target) as upstream, suppress(OSError):
            for end in (upstream, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_splice, args=(upstream, self.request), daemon=True).start()
            while data := self.request.recv(2**20):
                if data.startswith(_METHODS):
                    time.sleep(self.server.delay)
                upstream.sendall(data)
            upstream.shutdown(socket.SHUT_RDWR)


def _splice(source, target):
    """Inside the kernel, so that the relay leaves the cores to what is measured."""
    outlet, inlet = os.pipe()
    fcntl.fcntl(inlet, fcntl.F_SETPIPE_SZ, 2**20)
    with suppress(OSError):
        while count := os.splice(source.fileno(), inlet, 2**20):
            while count:
                count -= os.splice(outlet, target.fileno(), count)
        target.shutdown(socket.SHUT_RDWR)
    os.close(outlet), os.close(inlet)


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 256


@contextmanager
def far_away(endpoint, delay):
    """Yields another address of `endpoint`, at which each request takes `delay` seconds more."""
    with _Server(("127.0.0.1", 0), _Relay) as server:
        server.target, server.delay = ("127.0.0.1", int(endpoint.rpartition(":")[2])), delay
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
