"""Which headers pass through the router, each way."""

from collections.abc import Mapping

from aiohttp import web

from ninelives.http import wire
from ninelives.http.service import SERVICE
from ninelives.router.upstream import Address

_HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection"}
    | {"te", "trailer", "transfer-encoding", "upgrade"}
)
# The router has checked the Host, answers for CORS, and has inflated the body.
_NOT_FOR_SERVERS = _HOP_BY_HOP | {"host", "origin", "expect", "content-length", "content-encoding"}
_NOT_FOR_CLIENTS = _HOP_BY_HOP | {"date", "server", "vary"}


def request_head(
    request: web.Request, address: Address, record_bytes: int, body_bytes: int, get: str = ""
) -> bytes:
    """The head of the request to a server, or with `get` that of a GET with the same key.

    The router's own headers are never taken from a client, so no client can send a record.
    """
    path = request.rel_url.raw_path_qs
    if request.match_info.route.resource in (service := request.app[SERVICE]).mounted:
        path = path.removeprefix(service.root_path)
    own = [
        f"GET {get} HTTP/1.0" if get else f"{request.method} {path} HTTP/1.0",
        f"Host: {address.host_header}",
        f"{wire.RELAY}: {wire.VERSION}",
        f"Content-Length: {record_bytes + body_bytes}",
        *([f"{wire.RECORD_BYTES}: {record_bytes}"] if record_bytes else []),
    ]
    passed = [
        name + b": " + value
        for name, value in request.raw_headers
        if _passes(name.decode("latin-1"), _NOT_FOR_SERVERS)
    ]
    return b"\r\n".join([*(line.encode(errors="surrogateescape") for line in own), *passed, b"", b""])


def for_client(headers: Mapping[str, str], head: Mapping[str, str] | None = None) -> dict[str, str]:
    """The headers of a server's reply that its client gets. `head` adds those of a reply in parts."""
    passed = {name: value for name, value in headers.items() if _passes(name, _NOT_FOR_CLIENTS)}
    return passed | dict(head or {})


def _passes(name: str, held_back: frozenset[str]) -> bool:
    return (name := name.lower()) not in held_back and not name.startswith(wire.PREFIX)
