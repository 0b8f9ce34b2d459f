"""Times ninelives through HTTP against other engines, on the workloads of `ninelives bench`.

python -m benchmarks.peers --serve 'int4=MODEL --quantization int4' \\
    --driver 'Q4_0=PYTHON -m benchmarks.peers.llama_cpp q4_0.gguf' [--url vllm=127.0.0.1:8001] [-w single]

An engine with no server of its own is run by a driver in this folder, under a Python that has the engine
installed. A driver pays nothing for HTTP or sampling, which favours it a little.
"""

import argparse
import asyncio
import json
import random
import shlex
import sys
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from statistics import median

from ninelives.bench.run import Benchmark
from ninelives.bench.target import Settings, read_target
from ninelives.bench.workloads import WARM_UP, Workload, read_workload, sample_requests
from ninelives.chaos.live.server import start_server

# It runs a workload and returns its tokens a second, or None if the engine sits that workload out.
Timer = Callable[[Workload], Awaitable[float | None]]
Rounds = list[dict[str, float]]  # each engine's speed at one workload

DRIVER_TIMEOUT_S = 600.0
SETTLE_S = 15.0  # for the standbys to finish starting


async def time_server(url: str, workload: Workload) -> float:
    settings = Settings(seed=random.getrandbits(31), rounds=1)
    benchmark = Benchmark([read_target(url, "", "")], [workload], settings)
    await benchmark.warm_up()
    await benchmark.run()
    (score,) = benchmark.results().scores
    if score.tokens_per_s is None:
        sys.exit(f"{url}: {score.failure}")
    return score.tokens_per_s


@asynccontextmanager
async def start_driver(command: str) -> AsyncIterator[Timer]:
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*shlex.split(command), stdin=pipe, stdout=pipe)

    async def read_reply() -> dict[str, bool]:
        if not (line := await asyncio.wait_for(process.stdout.readline(), DRIVER_TIMEOUT_S)):
            sys.exit(f"{command} has ended.")
        return json.loads(line)

    async def time_driver(workload: Workload) -> float | None:
        if workload.shared and not greeting["caches_prefixes"]:
            return None
        settings = Settings(seed=random.getrandbits(31))
        requests, _ = sample_requests(workload, settings.token_ids, str(settings.seed))
        prompts, size = [request.prompt for request in requests], workload.concurrency
        batches = [prompts[first : first + size] for first in range(0, len(prompts), size)]
        job = json.dumps({"batches": batches, "output": workload.output})
        began = time.perf_counter()
        process.stdin.write(f"{job}\n".encode())
        await read_reply()
        tokens = sum(map(len, prompts)) if workload.counts_prompts else len(prompts) * workload.output
        return tokens / (time.perf_counter() - began)

    try:
        greeting = await read_reply()
        await time_driver(WARM_UP)
        yield time_driver
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def take_turns(timers: dict[str, Timer], workloads: Sequence[Workload], count: int) -> list[Rounds]:
    """Every other round runs backwards, so that a drift in the machine's speed favours no engine."""
    rounds: list[Rounds] = [[] for _ in workloads]
    for number in range(count):
        for workload, finished in zip(workloads, rounds, strict=True):
            finished.append(speeds := {})
            for label in reversed(timers) if number % 2 else timers:
                if speed := await timers[label](workload):
                    speeds[label] = speed
            shown = ", ".join(f"{label} {speed:.1f}" for label, speed in speeds.items())
            print(f"Round {number + 1}, {workload.name}: {shown}", flush=True)
    return rounds


def summarise(rounds: Rounds, ours: Sequence[str]) -> list[str]:
    """Give each engine's median speed. Ours are compared with each round's best peer, and with the first."""
    ratios = defaultdict[tuple[str, str], list[float]](list)
    for speeds in rounds:
        peers = [speed for label, speed in speeds.items() if label not in ours]
        for label in ours:
            if peers:
                ratios[label, "the best peer"].append(speeds[label] / max(peers))
            if label != ours[0]:
                ratios[label, ours[0]].append(speeds[label] / speeds[ours[0]])
    lines = [f"{label}: {median(speeds[label] for speeds in rounds):.1f} tokens/s" for label in rounds[0]]
    return lines + [
        f"{label} / {other}: {median(values):.2f} ({min(values):.2f} to {max(values):.2f})"
        for (label, other), values in ratios.items()
    ]


async def compare(arguments: argparse.Namespace) -> None:
    workloads = [read_workload(text) for text in arguments.workload or ("single", "batch", "prefill")]
    timers: dict[str, Timer] = {}
    async with AsyncExitStack() as stack:
        for label, words in arguments.serve:
            server = await stack.enter_async_context(
                start_server(["ninelives", "serve", *shlex.split(words)])
            )
            timers[label] = partial(time_server, server.url)
        for label, command in arguments.driver:
            timers[label] = await stack.enter_async_context(start_driver(command))
        timers |= {label: partial(time_server, url) for label, url in arguments.url}
        await asyncio.sleep(SETTLE_S)
        results = await take_turns(timers, workloads, arguments.rounds)
    for workload, rounds in zip(workloads, results, strict=True):
        print(workload.name, *summarise(rounds, [label for label, _ in arguments.serve]), sep="\n  ")


def labelled(text: str) -> tuple[str, str]:
    label, value = text.split("=", 1)
    return label, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--serve", type=labelled, action="append", required=True, metavar="LABEL=ARGUMENTS")
    parser.add_argument("--driver", type=labelled, action="append", default=[], metavar="LABEL=COMMAND")
    parser.add_argument("--url", type=labelled, action="append", default=[], metavar="LABEL=URL")
    parser.add_argument("--workload", "-w", action="append")
    parser.add_argument("--rounds", type=int, default=3)
    asyncio.run(compare(parser.parse_args()))


if __name__ == "__main__":
    main()
