"""Where our servers listen."""

import socket

from pointworld_assets.workspace.errors import UsageError

HOST = "127.0.0.1"


def require_free_port(port: int) -> None:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError as error:
            raise UsageError(f"Cannot serve on port {port}: {error.strerror}. Choose another with --port.") from None
