"""Which Unix user holds the other end of a loopback connection."""

import sys
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

Address = tuple[str, int]

_ESTABLISHED = "01"  # The kernel lists a socket that was closed as root's.


def owner_of(client: Address, server: Address) -> int | None:
    """None: it cannot be told. A JVM reaches an IPv4 address through an IPv6 socket."""
    for table, prefix in (("tcp", ""), ("tcp6", "::ffff:")):
        wanted = [_as_listed(prefix + host, port) for host, port in (client, server)]
        with suppress(FileNotFoundError), Path("/proc/net", table).open() as rows:
            for row in map(str.split, rows):
                if row[1:4] == [*wanted, _ESTABLISHED]:
                    return int(row[7])
    return None


def _as_listed(host: str, port: int) -> str:
    packed = ip_address(host).packed
    words = (int.from_bytes(packed[at : at + 4], sys.byteorder) for at in range(0, len(packed), 4))
    return "".join(f"{word:08X}" for word in words) + f":{port:04X}"
