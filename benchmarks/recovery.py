"""Measures, through HTTP, the pause that streams see when the worker of a default server dies.

python benchmarks/recovery.py [MODEL] [--context 100] [--faults SIGKILL SIGSEGV poison] [-- FLAGS OF serve]

A signal's pause is the longest inter-token latency of any stream in its round. A poison request crashes three
workers, and its figure is all that the slowest stream lost. Every token must match an undisturbed run.
With `-- --data-parallel-size 2`, each signal strikes the replica that has the most streams.
"""

import argparse
import asyncio
import random
import signal
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from itertools import pairwise

from ninelives.chaos.live.catalogue import COMPLETIONS, Call
from ninelives.chaos.live.client import Reply, difference, send
from ninelives.chaos.live.marks import Mark
from ninelives.chaos.live.server import Server, start_server
from ninelives.observe.status import Status

TOKENS_BEFORE = 12  # that each stream has had when the fault comes
TIMEOUT_S = 900.0


def make_calls(streams: int, context: int, output: int) -> list[Call]:
    prompts = [random.Random(seed).choices(range(100, 250), k=context) for seed in range(streams)]
    fields = {"max_tokens": output, "ignore_eos": True, "logprobs": 0}
    return [
        Call(str(seed), COMPLETIONS, fields | {"prompt": one, "seed": seed})
        for seed, one in enumerate(prompts)
    ]


def is_whole(status: Status) -> bool:
    has_spares = bool(status.spares)
    return all(one.state == "serving" and one.has_standby == has_spares for one in status.replicas)


async def strike(server: Server, fault: str) -> None:
    if fault == "poison":
        fields = {"prompt": [100, 101], "max_tokens": 4, "cache_salt": str(time.time())}
        reply = await send(
            server.session, Call(fault, COMPLETIONS, fields | Mark("segfault").fields()), stream=False
        )
        if reply.status != 422:
            sys.exit(f"The poison request got {reply.failure or 'an answer'}.")
        return
    status = await server.status()
    busiest = max(status.replicas, key=lambda replica: replica.running)
    victim = next(worker for worker in status.workers if worker.replica == busiest.replica)
    if not (busiest.running and server.signal(victim.pid, signal.Signals[fault])):
        sys.exit("The streams ended before the fault; raise --output.")


async def run_round(
    server: Server, calls: list[Call], fault: Callable[[], Awaitable[object]]
) -> tuple[list[Reply], list[list[float]]]:
    """Return the replies, and each stream's inter-token latencies from the moment that all were decoding."""
    await server.wait_for("have a standby", is_whole, TIMEOUT_S)
    arrivals: list[list[float]] = [[] for _ in calls]

    async def follow(call: Call, own: list[float]) -> Reply:
        return await send(server.session, call, stream=True, on_frame=lambda _: own.append(time.monotonic()))

    async with asyncio.timeout(TIMEOUT_S):
        replies = asyncio.gather(*map(follow, calls, arrivals))
        while min(map(len, arrivals)) < TOKENS_BEFORE and not replies.done():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        await asyncio.sleep(random.random() * (arrivals[0][-1] - arrivals[0][-2]))  # anywhere in a step
        began = time.monotonic()
        await fault()
        done = await replies
    return done, [[b - a for a, b in pairwise(own) if b > began] for own in arrivals]


async def measure(arguments: argparse.Namespace) -> None:
    calls = make_calls(arguments.streams, arguments.context, arguments.output)
    command = ["ninelives.cli.chaos_server"] if "poison" in arguments.faults else ["ninelives", "serve"]
    async with start_server([*command, arguments.model, *arguments.flags]) as server:
        calm, _ = await run_round(server, calls, lambda: asyncio.sleep(0))  # it fills the prefix cache too
        _, latencies = await run_round(server, calls, lambda: asyncio.sleep(0))
        step_s = statistics.median(one for own in latencies for one in own)
        print(f"An ordinary step takes {step_s:.3f} s.", flush=True)
        for fault in arguments.faults:
            pauses = []
            for _ in range(arguments.rounds):
                replies, latencies = await run_round(server, calls, lambda one=fault: strike(server, one))
                for reply, right in zip(replies, calm, strict=True):
                    if problem := reply.failure or difference(reply, right):
                        sys.exit(f"A stream did not survive {fault}: {problem}")
                lost_s = (sum(own) - step_s * len(own) for own in latencies)
                pauses.append(max(lost_s if fault == "poison" else map(max, latencies)))
            middle, each = statistics.median(pauses), ", ".join(f"{pause:.2f}" for pause in pauses)
            print(f"{fault}: median {middle:.2f} s, longest {max(pauses):.2f} s ({each})", flush=True)
    print(f"All {arguments.streams} streams matched the undisturbed run in every round.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=4)
    parser.add_argument("--context", type=int, default=100, help="tokens in each prompt")
    parser.add_argument("--output", type=int, default=48, help="tokens in each answer")
    parser.add_argument("--rounds", type=int, default=5, help="of each fault")
    choices = ("SIGKILL", "SIGSEGV", "SIGSTOP", "poison")
    parser.add_argument("--faults", nargs="+", choices=choices, default=choices[:2])
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    asyncio.run(measure(parser.parse_args(sys.argv[1:cut], argparse.Namespace(flags=sys.argv[cut + 1 :]))))


if __name__ == "__main__":
    main()
