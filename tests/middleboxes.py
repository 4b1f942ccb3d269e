"""What stands between a hospital and the server, on loopback."""

import select
import socket
import socketserver
import ssl
import subprocess
import threading
from base64 import b64encode
from contextlib import contextmanager, suppress


@contextmanager
def proxy(credentials, allowed, inspecting=None):
    """An HTTP proxy that tunnels to one address. Given a TLS context, it ends TLS itself."""

    class Tunnel(socketserver.StreamRequestHandler):
        def handle(self):
            head = b"".join(iter(lambda: self.rfile.readline() or b"\r\n", b"\r\n"))
            if b"Basic " + b64encode(credentials.encode()) not in head:
                return self.wfile.write(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
            if not head.startswith(f"CONNECT {allowed[0]}:{allowed[1]} ".encode()):
                return self.wfile.write(b"HTTP/1.1 403 Forbidden\r\n\r\n")
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            with suppress(OSError):
                if inspecting:
                    with inspecting.wrap_socket(self.connection, server_side=True) as opened:
                        server.overheard += opened.recv(2**16)
                else:
                    with socket.create_connection(("127.0.0.1", allowed[1])) as upstream:
                        self.relay({self.connection: upstream, upstream: self.connection})
            return None

        def relay(self, peers):
            while True:
                for source in select.select(list(peers), [], [])[0]:
                    if not (data := source.recv(2**16)):
                        return
                    server.relayed += len(data)
                    peers[source].sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as server:
        server.daemon_threads, server.relayed, server.overheard = True, 0, b""
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        server.address = f"127.0.0.1:{server.server_address[1]}"
        try:
            yield server
        finally:
            server.shutdown()


def self_signed(file, name):
    """A TLS server's context. The certificate and its key are also left in `file`."""
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "-"]
    names = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    made = subprocess.run(
        ["openssl", "req", "-x509", *key, *names], capture_output=True, check=True
    )
    file.write_bytes(made.stdout)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(file)
    return context
