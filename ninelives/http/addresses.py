"""Where the server listens, and which names a server without a key answers to."""

import errno
import ipaddress
import os
import socket
import ssl
import stat
from contextlib import ExitStack, suppress
from pathlib import Path

import msgspec

from ninelives import StartupError
from ninelives.config.server_settings import ServerSettings
from ninelives.observe.log import log

BACKLOG = 4096
CONTAINER_VARIABLES = ("KUBERNETES_SERVICE_HOST", "NINELIVES_IN_CONTAINER")  # the image sets the second


def with_environment(settings: ServerSettings) -> ServerSettings:
    """Fill in the keys and the address. Raises StartupError."""
    key = os.environ.get("VLLM_API_KEY", "").strip()  # a secret made from a file ends in a line break
    settings = msgspec.structs.replace(
        settings,
        api_key=settings.api_key or ((key,) if key else ()),
        named_api_key=settings.named_api_key or tuple(os.environ.get("NINELIVES_NAMED_API_KEY", "").split()),
        admin_key=settings.admin_key or os.environ.get("NINELIVES_ADMIN_KEY", "").strip() or None,
    )
    if settings.host or settings.uds:
        return settings
    if not any(name in os.environ for name in CONTAINER_VARIABLES):
        return msgspec.structs.replace(settings, host="127.0.0.1")
    if not is_guarded(settings):  # on loopback, it would fail every health probe and say nothing
        raise StartupError(
            "In a container the server listens on every address, so it needs a key: set VLLM_API_KEY or "
            "--api-key, or pass --host 0.0.0.0 to let in anyone who can reach it."
        )
    return msgspec.structs.replace(settings, host="0.0.0.0")


def is_guarded(settings: ServerSettings) -> bool:
    return bool(settings.api_key or settings.named_api_key) or settings.ssl_cert_reqs == ssl.CERT_REQUIRED


def open_sockets(settings: ServerSettings) -> list[socket.socket]:
    """Open a listening socket for each address of the host. Raises StartupError."""
    try:
        return [_unix_socket(settings.uds)] if settings.uds else _tcp_sockets(settings.host, settings.port)
    except (OSError, ValueError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else getattr(error, "strerror", None) or error
        where = settings.uds or f"{settings.host} port {settings.port}"
        flags = "--uds" if settings.uds else "--host or --port"
        raise StartupError(f"Cannot listen on {where} ({reason}); use another {flags}.") from None


def _tcp_sockets(host: str | None, port: int) -> list[socket.socket]:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    sockets, errors = [], []
    with ExitStack() as opened:
        for family, address in dict.fromkeys((one[0], one[4]) for one in found):
            try:
                made = socket.create_server(address, family=family, backlog=BACKLOG)
            except OSError as error:
                if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):
                    raise
                errors.append(error)  # localhost also names ::1 on a machine without IPv6
            else:
                sockets.append(opened.enter_context(made))
        if not sockets:
            raise errors[0]
        opened.pop_all()
    return sockets


def _unix_socket(path: str) -> socket.socket:
    """A socket's file outlives its server, and is replaced unless something still listens on it."""
    with suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if stat.S_ISSOCK(Path(path).lstat().st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            Path(path).unlink()
    with ExitStack() as opened:
        made = opened.enter_context(socket.socket(socket.AF_UNIX))
        made.bind(path)
        made.listen(BACKLOG)
        opened.pop_all()
    return made


def warn_if_exposed(hosts: list[str], settings: ServerSettings) -> None:
    for host in hosts:
        if not is_guarded(settings) and not is_loopback(host):
            log.warning("Anyone who can reach this address can use the server; set --api-key.", host=host)


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")


def is_own_host(header: str, settings: ServerSettings) -> bool:
    """Whether a Host header names this server.

    Any other name may be one that a web page has pointed at this machine, as in DNS rebinding.
    """
    name = _host_name(header)
    allowed = {_host_name(one) for one in (*settings.allowed_hosts, settings.host or "localhost")}
    return is_loopback(name) or name in allowed or "*" in allowed


def _host_name(text: str) -> str:
    """A host's name without its port, its brackets and a trailing dot."""
    name = text[1:].partition("]")[0] if text.startswith("[") else text.partition(":")[0]
    return name.lower().removesuffix(".")
