"""`ninelives chaos`"""

import argparse

from ninelives.cli import chaos_live, chaos_sim


def add_command(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="HARNESS")
    chaos_sim.add_command(commands.add_parser("sim", help="Run the actors against fake workers and faults."))
    chaos_live.add_command(
        commands.add_parser("live", help="Signal the workers of a real server under load.")
    )
