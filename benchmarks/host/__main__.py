"""Measures what the host costs, and prints each figure beside its target. It wants a quiet machine."""

import argparse
import asyncio
import sys
import tempfile
from pathlib import Path

from benchmarks.host import actors, idle, scaling, streams
from benchmarks.host.model import write_model
from ninelives.cli.limits import allow_many_sockets
from ninelives.cli.values import at_least

PARTS = ("actors", "streams", "scaling", "idle")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host", description=__doc__)
    add = parser.add_argument
    add("--only", action="append", choices=PARTS, help="Run this part; repeat it for more. Default: all.")
    add("--turns", type=at_least(int, 1, most=10), default=9, help="That each case of `actors` gets.")
    add("--tokens", type=at_least(int, 200, most=2000), default=800, help="In each of the streams.")
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="For `idle`; `scaling` has its tokenizer.",
    )
    arguments, missed = parser.parse_args(), 0
    allow_many_sockets()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = write_model(folder)
        parts = {
            "actors": lambda: actors.measure(model, folder, arguments.turns),
            "streams": lambda: streams.measure(model, folder, arguments.tokens),
            "scaling": lambda: scaling.measure(model, folder, arguments.model),
            "idle": lambda: idle.measure(arguments.model),
        }
        for part in dict.fromkeys(arguments.only or PARTS):
            figures = asyncio.run(parts[part]())
            print(*figures, sep="\n", end="\n\n", flush=True)
            missed += sum(figure.is_missed for figure in figures)
    print(f"Targets missed: {missed}." if missed else "Every target holds.")
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
