"""`ninelives run-batch`"""

import argparse
import re
import sys
from contextlib import ExitStack
from pathlib import Path

from msgspec.structs import replace

from ninelives.cli.command_line import read_command_line
from ninelives.cli.exits import exit_on_signals, unwind_on_signals
from ninelives.cli.flags import add_flags
from ninelives.cli.limits import check_address_space
from ninelives.config.declarations import flag
from ninelives.config.server_settings import REPLY_SETTINGS, ServerSettings
from ninelives.config.settings import EngineSettings
from ninelives.errors import StartupError

NO_TIMEOUT_S = 1e9  # the queue holds nothing but this batch


def add_command(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-i",
        "--input-file",
        required=True,
        metavar="FILE",
        help="Requests in OpenAI's batch format, one a line.",
    )
    parser.add_argument(
        "-o",
        "--output-file",
        required=True,
        metavar="FILE",
        help="The answers. A run carries on with its own.",
    )
    add_flags(parser, shown=(*EngineSettings.__struct_fields__, *REPLY_SETTINGS))
    parser.usage = "%(prog)s -i FILE -o FILE --model MODEL [flags]"
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    with ExitStack() as held:
        with exit_on_signals():
            line = read_command_line(arguments, takes_model_flag=True)
            source, target = _local(arguments.input_file, "-i"), _local(arguments.output_file, "-o")
            check_address_space()

            # These are slow to import, and neither --help nor a refusal has need of them.
            import asyncio

            from ninelives.batch.input import open_input
            from ninelives.batch.output import open_output
            from ninelives.batch.run import run_batch
            from ninelives.engine import open_engine
            from ninelives.http.server import tune_process
            from ninelives.observe.log import log

            for notice in (*line.notices, *_unused(line.server)):
                log.warning(notice)
            requests = held.enter_context(open_input(source))
            output = held.enter_context(open_output(target, requests))
            if not requests.count:
                log.warning(f"{source} holds no requests.")

        async def load_and_run() -> None:
            server = ServerSettings(**{name: getattr(line.server, name) for name in REPLY_SETTINGS})
            is_quiet = line.engine.disable_log_stats or sys.stderr.isatty()  # a line would break the bar
            flags = replace(line.engine, queue_timeout=NO_TIMEOUT_S, disable_log_stats=is_quiet)
            async with open_engine(line.model, flags) as engine:
                tune_process(engine)
                await run_batch(engine, requests, output, line.engine, server)

        with unwind_on_signals():
            try:
                asyncio.run(load_and_run())
            except BaseException:
                if output.has_begun:
                    done = f"{output.count} of {requests.count} lines are done"
                    log.warning(f"{done}; run the same command to carry on.")
                raise
    return 0


def _local(given: str, name: str) -> Path:
    if re.match(r"[a-z0-9]+://", given):
        raise StartupError(f"{name} takes a file and no URL; copy the file to or from this machine yourself.")
    return Path("/dev/stdin" if (given, name) == ("-", "-i") else given).expanduser()


def _unused(server: ServerSettings) -> list[str]:
    """Notices for the server's flags. They are not errors, so that its `--config` file can be reused."""
    defaults = ServerSettings()
    return [
        f"{flag(name)} has no effect: a batch opens no port."
        for name in server.__struct_fields__
        if name not in REPLY_SETTINGS and getattr(server, name) != getattr(defaults, name)
    ]
