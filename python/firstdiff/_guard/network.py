"""The address at which the other ranks can reach this one, in a job that has no gloo group to show it.

Left alone, gloo listens on what the host's name resolves to, which in containers and on Debian is loopback. So each
rank takes the address from which it reaches the job's store. The store's own host may know itself as `localhost`; it
takes the address from which it reaches another rank. An interface that the job names for gloo or NCCL comes first.
"""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator
from typing import Any

_LOOPBACK = "127.0.0.1"


def rendezvous_host(store: Any) -> str:
    """A store in a file has none, so there it is this host."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None) or socket.gethostname()


def address_towards(host: str) -> str:
    """Connecting a datagram socket only looks up the route, and sends nothing. gloo needs one family on all ranks."""
    with contextlib.suppress(OSError, UnicodeError):
        for family, kind, _, _, address in sorted(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)):
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return str(probe.getsockname()[0])
    return _LOOPBACK


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def named_interfaces() -> Iterator[str]:
    """NCCL's variable holds prefixes, or after `=` whole names. After `^` it says only what not to use."""
    yield from filter(None, os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
    wanted = os.environ.get("NCCL_SOCKET_IFNAME", "")
    if wanted and not wanted.startswith("^"):
        names = [name for _, name in socket.if_nameindex()]
        for word in filter(None, wanted.removeprefix("=").split(",")):
            yield from (name for name in names if name == word or (name.startswith(word) and wanted[0] != "="))
