"""The entry point. It picks a command, and turns an error into one sentence and an exit status."""

import argparse
import logging
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from ninelives.cli import chaos, plan, serve
from ninelives.cli.flags import with_dashes
from ninelives.errors import NinelivesError
from ninelives.observe.log import configure_logging

INTERRUPTED = 130


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see --help.\n")


def make_parser() -> Parser:
    parser = Parser(
        prog="ninelives", description="An LLM inference engine that no request can kill or wedge."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    serve.add_command(commands.add_parser("serve", help="Serve a model over HTTP."))
    plan.add_command(commands.add_parser("plan", help="Show what serve would do, without loading."))
    chaos.add_command(commands.add_parser("chaos", help="Prove that faults lose nothing."))
    return parser


def main() -> NoReturn:
    arguments = make_parser().parse_args(with_dashes(sys.argv[1:]))
    run_and_exit(lambda: arguments.run(arguments))


def run_and_exit(command: Callable[[], int]) -> NoReturn:
    configure_logging()
    try:
        status = command()
    except NinelivesError as error:
        print(f"ninelives: {error}", file=sys.stderr)
        status = 1
    except KeyboardInterrupt:
        status = INTERRUPTED
    logging.shutdown()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # an interrupted download would keep its threads, and the process, alive
