"""The entry point. It picks a command and runs it."""

import argparse
import sys
from collections.abc import Collection
from importlib import import_module
from typing import Any, NoReturn

from ninelives.cli.exits import exit_on_signals, reopen_closed_outputs, run_and_exit
from ninelives.cli.parser import Parser

# Each has a module of that name here, with an `add_command`.
COMMANDS = {
    "serve": "Serve a model over HTTP.",
    "route": "Front servers, so that calls outlive them.",
    "run-batch": "Answer a file of requests, and carry on after a kill.",
    "plan": "Show what serve would do, without loading.",
    "bench": "Time any OpenAI-compatible servers.",
    "chaos": "Prove that faults lose nothing.",
}


class _ShowVersion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(version("ninelives"))
        parser.exit()


def make_parser(wanted: Collection[str] = COMMANDS) -> Parser:
    """Only the wanted commands are imported, which keeps `--help` quick."""
    parser = Parser(
        prog="ninelives", description="An LLM inference engine that no request can kill or wedge."
    )
    parser.add_argument("--version", action=_ShowVersion, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, text in COMMANDS.items():
        command = commands.add_parser(name, help=text, description=text)
        if name in wanted:
            import_module(f"ninelives.cli.{name.replace('-', '_')}").add_command(command)
    return parser


def main() -> NoReturn:
    reopen_closed_outputs()
    with exit_on_signals():
        arguments = make_parser(sys.argv[1:2]).parse_args()
    run_and_exit(lambda: arguments.run(arguments))
