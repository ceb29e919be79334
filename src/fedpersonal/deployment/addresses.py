"""Where a server listens, given the name by which the nodes know it."""

import ipaddress
import re

from fedpersonal.errors import BadInputError

DEFAULT_PORT = 9092
LOOPBACK, EVERYWHERE = "127.0.0.1", "0.0.0.0"


def listening_address(host: str, flag: str) -> str:
    """`flag` is the option that gave the host."""
    try:
        number = ipaddress.ip_address(host)
    except ValueError:
        if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9.-]*[A-Za-z0-9])?", host):
            raise BadInputError(
                f"{flag} {host}: give the server's name or address alone, such as fl.example.org"
            ) from None
        return LOOPBACK if host == "localhost" else EVERYWHERE
    if number.version == 6 or number.is_unspecified:
        raise BadInputError(f"{flag} {host}: give the name or IPv4 address that the nodes will use")
    return host if number.is_loopback else EVERYWHERE
