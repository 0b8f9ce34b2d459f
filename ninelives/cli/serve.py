"""`ninelives serve`"""

import argparse
import asyncio
import resource
from collections.abc import Sequence
from contextlib import suppress

from ninelives.cli.flags import add_flags, read_flags
from ninelives.config.settings import EngineSettings, ServerSettings
from ninelives.engine import WORKER_COMMAND, open_engine
from ninelives.errors import StartupError


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="A hub id or a folder.")
    parser.add_argument("--model", dest="model_flag", help=argparse.SUPPRESS)
    add_flags(parser, ServerSettings)
    add_flags(parser, EngineSettings)
    parser.set_defaults(run=run)


def model_of(arguments: argparse.Namespace) -> str:
    model: str | None = arguments.model or arguments.model_flag
    if not model:
        raise StartupError("Name a model: a hub id or a folder.")
    return model


def run(arguments: argparse.Namespace, worker_command: Sequence[str] = WORKER_COMMAND) -> int:
    from ninelives.http.server import serve  # aiohttp is slow to import, and --help has no need of it

    model = model_of(arguments)
    server, engine = read_flags(arguments, ServerSettings), read_flags(arguments, EngineSettings)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # each open stream is a socket, and the usual limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    asyncio.run(serve(open_engine(model, engine, worker_command), server))
    return 0
