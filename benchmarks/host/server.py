"""`python -m benchmarks.host.server MODEL --step-log FILE`: `ninelives serve`, with the paced worker."""

import os

from benchmarks.host.worker import PACE_S, command
from ninelives.actors.child import die_with
from ninelives.cli import serve
from ninelives.cli.exits import run_and_exit
from ninelives.cli.parser import Parser

if __name__ == "__main__":
    die_with(os.getppid())
    parser = Parser(prog="benchmarks.host.server")
    serve.add_command(parser)
    parser.add_argument("--step-log", required=True)
    parser.add_argument("--pace", type=float, default=PACE_S)
    arguments = parser.parse_args()
    run_and_exit(lambda: serve.run(arguments, command(arguments.step_log, arguments.pace)))
