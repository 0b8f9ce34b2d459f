"""Measures, through HTTP, the longest pause that streams see when the worker of a default server is killed.

python benchmarks/recovery.py [MODEL] [--streams 8] [--rounds 5] [--kills 3] [-- FLAGS OF `ninelives serve`]

With `-- --data-parallel-size 2`, each kill strikes the replica that has the most streams.
"""

import argparse
import asyncio
import signal
import statistics
import sys
import time
from itertools import pairwise

from ninelives.chaos.live.catalogue import CHAT, Call
from ninelives.chaos.live.client import Reply, difference, send
from ninelives.chaos.live.server import Server, start_server
from ninelives.observe.status import Status

TOPICS = ("cats", "the tides", "a clock", "bread", "bees", "a lighthouse", "the moon", "a long journey")
FIRST_KILL_TOKENS = 64
TOKENS_A_KILL = 16
QUIET_S = 3.0  # between rounds, for the new spare to finish its imports
TIMEOUT_S = 300.0


def make_calls(streams: int, kills: int) -> list[Call]:
    fields = {"max_tokens": FIRST_KILL_TOKENS + TOKENS_A_KILL * (kills + 1), "ignore_eos": True}
    asks = [f"Write story number {i}, about {TOPICS[i % len(TOPICS)]}." for i in range(streams)]
    return [
        Call(ask, CHAT, fields | {"messages": [{"role": "user", "content": ask}], "seed": seed})
        for seed, ask in enumerate(asks)
    ]


def is_whole(status: Status) -> bool:
    return all(replica.state == "serving" for replica in status.replicas)


async def run_round(server: Server, calls: list[Call], kills: int) -> tuple[list[Reply], list[float]]:
    """Kill again as soon as every stream has had another token. Return each kill's pause."""
    arrivals: list[list[float]] = [[] for _ in calls]
    counts, killed_at = [0] * len(calls), []

    async def follow(index: int) -> Reply:
        def on_frame(reply: Reply) -> None:
            arrivals[index].append(time.monotonic())
            counts[index] = reply.token_count

        return await send(server.session, calls[index], stream=True, on_frame=on_frame)

    replies = asyncio.gather(*map(follow, range(len(calls))))
    wanted = [FIRST_KILL_TOKENS] * len(calls)
    async with asyncio.timeout(TIMEOUT_S):
        for _ in range(kills):
            while any(count < least for count, least in zip(counts, wanted, strict=True)):  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            before = await server.wait_for("recover", is_whole, TIMEOUT_S)
            busiest = max(before.replicas, key=lambda replica: replica.running)
            if not busiest.running:
                break  # they finished while the last victim was restarting
            victim = next(worker for worker in before.workers if worker.replica == busiest.replica)
            killed_at.append(time.monotonic())
            if not server.signal(victim.pid, signal.SIGKILL):
                sys.exit("The worker was gone before it could be killed.")
            await server.wait_for("see its worker die", lambda now, e=before.epoch: now.epoch > e, TIMEOUT_S)
            wanted = [count + 1 for count in counts]
        done = await replies
    gaps = [gap for times in arrivals for gap in pairwise(times)]
    spans = pairwise([*killed_at, time.monotonic()])
    return done, [max((b - a for a, b in gaps if began < b <= ended), default=0) for began, ended in spans]


async def measure(arguments: argparse.Namespace) -> None:
    calls, rounds = make_calls(arguments.streams, arguments.kills), []
    async with start_server(["ninelives", "serve", arguments.model, *arguments.flags]) as server:
        calm, _ = await run_round(server, calls, 0)
        for number in range(1, arguments.rounds + 1):
            await asyncio.sleep(QUIET_S)
            replies, pauses = await run_round(server, calls, arguments.kills)
            for reply, right in zip(replies, calm, strict=True):
                if problem := reply.failure or difference(reply, right):
                    sys.exit(f"A stream did not survive round {number}: {problem}")
            print(f"round {number}: " + ", ".join(f"{pause:.2f} s" for pause in pauses), flush=True)
            rounds.append(pauses)
    firsts, laters = [pauses[0] for pauses in rounds], [pause for pauses in rounds for pause in pauses[1:]]
    for name, pauses in (("a first kill", firsts), ("a kill right after a recovery", laters)):
        if pauses:
            middle = statistics.median(pauses)
            print(f"{name}: median {middle:.2f} s, longest {max(pauses):.2f} s, of {len(pauses)} kills")
    print(f"All {arguments.streams} streams matched the undisturbed run in every round.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--kills", type=int, default=3, help="in each round, one right after another")
    cut = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    asyncio.run(measure(parser.parse_args(sys.argv[1:cut], argparse.Namespace(flags=sys.argv[cut + 1 :]))))


if __name__ == "__main__":
    main()
