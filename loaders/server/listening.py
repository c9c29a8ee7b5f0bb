"""A server's socket."""

import ipaddress
import socket

from qpack.format_spec.base.errors import QpackError

_BACKLOG = 2048


def listen(host: str, port: int) -> socket.socket:
    """Take the port at once, so that early requests wait for the model and no other server can."""
    is_ipv6 = ":" in host
    try:
        listener = socket.create_server(
            (host, port),
            family=socket.AF_INET6 if is_ipv6 else socket.AF_INET,
            backlog=_BACKLOG,
            dualstack_ipv6=host == "::" and socket.has_dualstack_ipv6(),
        )
    except OSError as error:
        # Python adds the address to the cause, as a tuple.
        cause = str(error.strerror or error).partition(" (while")[0]
        place = f"port {port} of {host or 'every address'}"
        raise QpackError(f"cannot listen on {place}: {cause}") from error
    # Connections inherit this. Without it, a token would wait for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_loopback(host: str | None) -> bool:
    """Whether only this machine can reach a server that listens on `host`."""
    if not host:
        return False
    addresses = [address[0] for *_, address in socket.getaddrinfo(host, None)]
    return all(ipaddress.ip_address(address).is_loopback for address in addresses)
