"""`ninelives route`"""

import argparse

from ninelives.cli.command_line import read_flags
from ninelives.cli.exits import exit_on_signals
from ninelives.cli.flags import add_setting_flags
from ninelives.cli.limits import allow_many_sockets, check_address_space, max_connections
from ninelives.cli.values import at_least
from ninelives.machine import default_host_budget_bytes

# These mean to the router what they mean to a server.
SHARED_SETTINGS = (
    "host", "port", "uds", "root_path", "sse_keep_alive_interval", "write_timeout", "shutdown_timeout",
    "host_memory_budget", "api_key", "named_api_key", "allowed_hosts", "ssl_certfile", "ssl_keyfile",
    "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers", "allowed_origins", "allowed_methods", "allowed_headers",
    "allow_credentials", "uvicorn_log_level", "disable_uvicorn_access_log",
    "disable_access_log_for_endpoints",
)  # fmt: skip
WAIT_TIMEOUT_S = 300.0
SERVER_TIMEOUT_S = 10.0


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s URL... [flags]"
    parser.add_argument(
        "urls", nargs="+", metavar="URL", help="A server, or a DNS name whose every address is one."
    )
    for flag, default_s, text in (
        ("--wait-timeout", WAIT_TIMEOUT_S, "Seconds that a call may wait for a server."),
        ("--server-timeout", SERVER_TIMEOUT_S, "Seconds of silence after which a server loses its calls."),
    ):
        seconds = at_least(float, 0.1, most=1e9)
        parser.add_argument(
            flag, type=seconds, default=default_s, metavar="X", help=f"{text} Default: {default_s:g}."
        )
    add_setting_flags(parser, SHARED_SETTINGS)
    parser.set_defaults(run=run)


@exit_on_signals()  # until the router takes them over
def run(arguments: argparse.Namespace) -> int:
    engine, server = read_flags(arguments)
    check_address_space()

    # These are slow to import, and neither --help nor a refusal has need of them.
    import asyncio

    from ninelives.router.server import route
    from ninelives.router.servers import read_url
    from ninelives.router.service import RouterSettings

    router_settings = RouterSettings(
        targets=[read_url(url) for url in arguments.urls],
        budget_bytes=engine.host_memory_budget or default_host_budget_bytes(),
        wait_timeout_s=arguments.wait_timeout,
        server_timeout_s=arguments.server_timeout,
    )
    allow_many_sockets()
    # A call has a second socket, to its server, and a sixteenth of the files are kept for health probes.
    asyncio.run(route(server, router_settings, max_connections(workers=0) * 15 // 32))
    return 0
