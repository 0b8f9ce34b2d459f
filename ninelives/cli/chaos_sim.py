"""`ninelives chaos sim`"""

import argparse
import sys
import time
from collections import Counter

from tqdm import tqdm

from ninelives.chaos.sim.ledger import BRANCHES
from ninelives.chaos.sim.run import simulate
from ninelives.cli.values import at_least

FULL_COVERAGE_SEEDS = 1000
MAX_SHOWN_FAILURES = 10


def add_command(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--seeds", type=at_least(int, 1), default=200, metavar="N", help="Run N seeds. Default: 200."
    )
    which.add_argument("--seed", type=int, metavar="S", help="Replay one seed, and print its trace.")
    parser.add_argument("--first-seed", type=int, default=0, metavar="S", help="Where --seeds starts.")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    if arguments.seed is not None:
        return _replay(arguments.seed)
    return _sweep(range(arguments.first_seed, arguments.first_seed + arguments.seeds))


def _replay(seed: int) -> int:
    ledger = simulate(seed, trace=True)
    print(*ledger.trace or (), sep="\n")
    print(f"seed {seed}: {'; '.join(ledger.violations) or 'passed'}")
    return int(bool(ledger.violations))


def _sweep(seeds: range) -> int:
    branches = Counter[str]()
    failures = requests = steps = 0
    began = time.perf_counter()
    for seed in tqdm(seeds, unit="seed", disable=None, leave=False):
        ledger = simulate(seed)
        branches += ledger.branches
        requests, steps = requests + ledger.requests, steps + ledger.steps
        failures += bool(ledger.violations)
        if ledger.violations and failures <= MAX_SHOWN_FAILURES:
            tqdm.write(f"seed {seed}: {ledger.violations[0]}; replay it with --seed {seed}", sys.stdout)
    rate = len(seeds) / (time.perf_counter() - began)
    for branch in BRANCHES:
        print(f"{branches[branch]:10,}  {branch}")
    print(
        f"{len(seeds):,} seeds, {failures:,} with violations. A seed averages {requests / len(seeds):.0f} "
        f"requests and {steps / len(seeds):.0f} steps; {rate:.1f} seeds a second."
    )
    missed = [branch for branch in BRANCHES if not branches[branch]]
    if missed:
        print(f"Never reached: {', '.join(missed)}.")
    return int(bool(failures or (missed and len(seeds) >= FULL_COVERAGE_SEEDS)))
