"""`ninelives serve`"""

import argparse
from collections.abc import Sequence

from ninelives.cli.command_line import read_command_line
from ninelives.cli.exits import exit_on_signals, exit_stopped
from ninelives.cli.flags import add_flags
from ninelives.cli.limits import allow_many_sockets, check_address_space, max_connections


def add_command(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)
    parser.set_defaults(run=run)


@exit_on_signals()  # until the server takes them over, which it does before it starts a process
def run(arguments: argparse.Namespace, worker_command: Sequence[str] | None = None) -> int:
    line = read_command_line(arguments)
    check_address_space()

    # These are slow to import, and neither --help nor a refusal has need of them.
    import asyncio

    from ninelives.engine import WORKER_COMMAND, open_engine
    from ninelives.http.addresses import with_environment
    from ninelives.http.server import serve
    from ninelives.observe.log import log

    for notice in line.notices:
        log.warning(notice)
    allow_many_sockets()
    workers = line.engine.tensor_parallel_size * line.engine.data_parallel_size
    connections = max_connections(workers, may_scale=bool(with_environment(line.server).admin_key))
    opening = open_engine(line.model, line.engine, worker_command or WORKER_COMMAND)
    if interruption := asyncio.run(serve(opening, line.server, connections)):
        exit_stopped(interruption)
    return 0
