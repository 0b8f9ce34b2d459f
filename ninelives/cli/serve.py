"""`ninelives serve`"""

import argparse
import resource
from collections.abc import Sequence
from contextlib import suppress

from ninelives.cli.flags import add_flags
from ninelives.cli.line import CommandLine, read_line
from ninelives.cli.parser import Parser


def add_command(parser: argparse.ArgumentParser) -> None:
    add_flags(parser)
    parser.set_defaults(run=run)


def read_words(words: Sequence[str]) -> CommandLine:
    """What `ninelives serve WORDS` asks for. Raises StartupError."""
    parser = Parser(prog="ninelives serve")
    add_command(parser)
    return read_line(parser.parse_args(words))


def run(arguments: argparse.Namespace, worker_command: Sequence[str] | None = None) -> int:
    line = read_line(arguments)

    # These are slow to import, and neither --help nor a refusal has need of them.
    import asyncio

    from ninelives.engine import WORKER_COMMAND, open_engine
    from ninelives.http.server import serve
    from ninelives.observe.log import log

    for notice in line.notices:
        log.warning(notice)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # each open stream is a socket, and the usual limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asyncio.run(serve(open_engine(line.model, line.engine, worker_command or WORKER_COMMAND), line.server))
    return 0


def model_of(arguments: argparse.Namespace) -> str:
    return read_line(arguments).model
