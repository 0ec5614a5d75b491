"""The other end of a call's connection."""

import contextlib
import os
import socket
import stat
from urllib.parse import unquote


def address_of(peer: str) -> tuple[str, int]:
    """gRPC writes a peer as ipv4:127.0.0.1:4000 or ipv6:%5B::1%5D:4000."""
    host, _, port = unquote(peer).partition(":")[2].rpartition(":")
    return host.strip("[]"), int(port or 0)


def disconnect(peer: str, local_port: int) -> None:
    """Shuts down a peer's connection to our port, which ends all the calls on it.

    grpc.aio has no other way to free a message that its client will not read: a server can neither
    cancel a call nor close a connection. So the socket is found among this process's files.
    """
    wanted = address_of(peer)
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # It has closed meanwhile, or is not connected.
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                with socket.socket(fileno=os.dup(descriptor)) as found:
                    if _ends(found) == (wanted, local_port):
                        found.shutdown(socket.SHUT_RDWR)


def _ends(connection: socket.socket) -> tuple[tuple[str, int], int] | None:
    if connection.family not in (socket.AF_INET, socket.AF_INET6):
        return None
    host, port, *_ = connection.getpeername()
    return (host.removeprefix("::ffff:"), port), connection.getsockname()[1]
