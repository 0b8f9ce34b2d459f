"""`python -m ninelives.cli.chaos_router`: `ninelives route`, ending with the harness that starts it."""

import os

from ninelives.actors.child import die_with
from ninelives.cli import route
from ninelives.cli.exits import run_and_exit
from ninelives.cli.parser import Parser

if __name__ == "__main__":
    die_with(os.getppid())
    parser = Parser(prog="ninelives.cli.chaos_router")
    route.add_command(parser)
    run_and_exit(lambda: route.run(parser.parse_args()))
