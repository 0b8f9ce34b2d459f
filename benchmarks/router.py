"""Measures what `ninelives route` adds to a token's latency, and whether its memory is flat.

The server is real, and its worker computes nothing: a step takes a set time, and a token tells its age.
"""

import argparse
import asyncio
import gc
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median, quantiles
from urllib.parse import urlsplit

from benchmarks.host.figures import Figure
from benchmarks.host.model import write_model
from benchmarks.host.streams import Call, drive
from benchmarks.host.worker import PACE_S
from ninelives.chaos.live.fleet import ROUTER_COMMAND
from ninelives.chaos.live.server import Server, start_server
from ninelives.cli.limits import allow_many_sockets
from ninelives.cli.values import at_least

PARTS = ("latency", "memory")
CHAT = "/v1/chat/completions"
TARGET_ADDED_MS = 2.0
TARGET_GROWTH_MIB = 2.0
SAMPLES = 10  # of the memory; the first is the baseline, as the tables of prefixes are full by then
AT_ONCE = 64


def port_of(server: Server) -> int:
    return urlsplit(server.url).port or 0


def cpu_s(server: Server) -> float:
    return sum(server.host.cpu_times()[:2])


def waits_ms(server: Server, streams: int, tokens: int) -> list[float]:
    calls = [Call(CHAT, tokens) for _ in range(streams)]
    gc.disable()
    drive(port_of(server), calls, streams)
    gc.enable()
    if not all(call.is_whole for call in calls):
        raise SystemExit("A stream was not whole.")
    return [wait for call in calls for wait in call.waits_ms()]


def measure_latency(server: Server, router: Server, arguments: argparse.Namespace) -> list[Figure]:
    """The two ways take turns, so that a slow spell of the machine falls on both."""
    direct, routed, shares, before_s = [], [], [], cpu_s(router)
    for _ in range(arguments.rounds):
        began, host_s = time.monotonic(), cpu_s(server)
        direct.append(waits_ms(server, arguments.streams, arguments.tokens))
        shares.append((cpu_s(server) - host_s) / (time.monotonic() - began))
        routed.append(waits_ms(router, arguments.streams, arguments.tokens))
    added = [median(one) - median(other) for one, other in zip(routed, direct, strict=True)]
    each_us = 1e6 * (cpu_s(router) - before_s) / sum(map(len, routed))

    def figure(name: str, rounds: list[list[float]]) -> Figure:
        cuts = quantiles([wait for one in rounds for wait in one], n=100)
        return Figure(name, cuts[49], "ms", detail=f"p99 {cuts[98]:.1f}")

    return [
        figure(f"A token's median wait, {arguments.streams} streams: direct", direct),
        figure("  through the router", routed),
        Figure("  added", median(added), "ms", TARGET_ADDED_MS, f"from {min(added):.2f} to {max(added):.2f}"),
        Figure("  the router's processor time for a token", each_us, "µs"),
        Figure("  the server's share of a core, with no router", 100 * median(shares), "%"),
    ]


def measure_memory(router: Server, count: int) -> list[Figure]:
    sizes_mib, lost = [], 0
    for sample in range(SAMPLES):
        calls = list(distinct_calls(sample, count // SAMPLES))
        drive(port_of(router), calls, AT_ONCE)
        lost += sum(not call.is_whole for call in calls)
        sizes_mib.append(router.host.memory_info().rss / 2**20)
    shown = " ".join(f"{size:.1f}" for size in sizes_mib)
    return [
        Figure(f"{count:,} calls: lost", lost, "", 0),
        Figure(
            "  growth after the first tenth", max(sizes_mib) - sizes_mib[0], "MiB", TARGET_GROWTH_MIB, shown
        ),
    ]


def distinct_calls(sample: int, count: int) -> Iterator[Call]:
    """Each has a prefix that the router has never seen, and is long enough to be remembered."""
    return (Call(CHAT, 2, prompt=f"{sample} {index} ".ljust(400, ".")) for index in range(count))


async def measure(folder: Path, arguments: argparse.Namespace) -> list[Figure]:
    words = ["benchmarks.host.server", write_model(folder), f"--step-log={folder / 'steps'}"]
    words += ["--load-format=dummy", "--kernels=cpu", "--no-warm-spare", "--max-num-seqs=1024"]
    words += ["--max-num-batched-tokens=32768", "--num-gpu-blocks-override=131072"]
    words.append(f"--pace={arguments.step_ms / 1000}")
    async with start_server(words) as server, start_server([*ROUTER_COMMAND, server.url]) as router:
        drive(port_of(router), [Call(CHAT, 2)], 1)  # the template is compiled at its first use
        parts = arguments.only or PARTS
        figures = measure_latency(server, router, arguments) if "latency" in parts else []
        return figures + (measure_memory(router, arguments.calls) if "memory" in parts else [])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.router", description=__doc__)
    add = parser.add_argument
    add("--only", action="append", choices=PARTS, help="Run this part. Default: both.")
    add("--streams", type=at_least(int, 1, most=1024), default=256)
    add("--tokens", type=at_least(int, 2, most=2000), default=400, help="In each of the streams.")
    add("--step-ms", type=at_least(float, 1, most=1000), default=1000 * PACE_S)
    add("--rounds", type=at_least(int, 1), default=5)
    add("--calls", type=at_least(int, SAMPLES), default=100_000, help="For `memory`.")
    arguments = parser.parse_args()
    allow_many_sockets()
    with tempfile.TemporaryDirectory() as name:
        figures = asyncio.run(measure(Path(name), arguments))
    print(*figures, sep="\n")
    return int(any(figure.is_missed for figure in figures))


if __name__ == "__main__":
    sys.exit(main())
