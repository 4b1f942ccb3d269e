"""Python loads this in each of a peer's processes.

NVFlare finds its own address by connecting to an outside one, and has no setting against that.
"""

import socket

_connect = socket.socket.connect


def _connect_on_loopback(self, address):
    if isinstance(address, tuple) and address[0] not in ("localhost", "127.0.0.1", "::1"):
        raise OSError(f"{address[0]} is not loopback")
    return _connect(self, address)


socket.socket.connect = _connect_on_loopback
