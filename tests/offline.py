"""Keeps the tests' own process on this machine."""

import os
import socket
from contextlib import contextmanager

refused = []
"""The other hosts that were asked for. Clients swallow the error, so a fixture looks here."""


def refuse_other_hosts():
    connect, look_up = socket.socket.connect, socket.getaddrinfo

    def connect_here(self, address):
        if isinstance(address, tuple):
            _require_loopback(address[0])
        return connect(self, address)

    def look_up_here(host, *arguments, **options):
        _require_loopback(host)
        return look_up(host, *arguments, **options)

    socket.socket.connect, socket.getaddrinfo = connect_here, look_up_here


def _require_loopback(host):
    if host and not os.fsdecode(host).startswith(("127.", "localhost", "::1", "0.0.0.0")):
        refused.append(host)
        raise OSError(f"No test may contact {host}.")


@contextmanager
def environment(wanted):
    """Unlike `mock.patch.dict`, it never empties the environment, which another thread may be reading."""

    def become(variables):
        os.environ.update(variables)
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]

    before = dict(os.environ)
    become(wanted)
    try:
        yield
    finally:
        become(before)
