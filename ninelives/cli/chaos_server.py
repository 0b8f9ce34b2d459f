"""`python -m ninelives.cli.chaos_server`: `ninelives serve` with the harness's worker, for `chaos live`."""

import os
from typing import NoReturn

from ninelives.actors.child import die_with
from ninelives.cli import serve
from ninelives.cli.exits import run_and_exit
from ninelives.cli.parser import Parser


def main(worker_module: str = "ninelives.chaos.live.worker") -> NoReturn:
    die_with(os.getppid())
    parser = Parser(prog="ninelives.cli.chaos_server")
    serve.add_command(parser)
    parser.add_argument("--pace", type=float, default=0.0, metavar="S", help="Seconds added to every step.")
    arguments = parser.parse_args()
    run_and_exit(lambda: serve.run(arguments, (worker_module, str(arguments.pace))))


if __name__ == "__main__":
    main()
