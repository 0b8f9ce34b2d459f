"""Times one stream on a copy-and-edit task through HTTP, with n-gram drafts and without, turn by turn.

python benchmarks/speculation.py [MODEL] [--drafts 5] [--rounds 5] [--load 'COMMAND {port}']

`--load` times another client against the same two servers, as a check on what drafts cost where they miss.
"""

import argparse
import asyncio
import json
import shlex
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

from ninelives.chaos.live.server import Server, start_server

TASK = (
    "Dear Anna,\n\nThank you for you're letter of last week. The committee met on Tuesday and agreed to "
    "postpone the vote until the new budget is published. We has asked the treasurer to send the figures to "
    "every member before the end of the month. The library will stay open during the repairs, but the "
    "reading room on the second floor will be closed for three weeks. If you wants to borrow the projector "
    "for the summer lecture, please tell the caretaker by Friday. The next meeting is on Tuesday at seven, "
    "in the usual room, and I hope that you can come.\n\nBest wishes,\nTom\n\n"
    "Rewrite this letter with the grammar mistakes corrected."
)
SETTLE_S = 3.0  # for the spares to finish their imports


async def edit(answers: set[str], server: Server) -> dict[str, float]:
    """A new salt keeps the prompt out of the cache, so the clock includes all of it."""
    body = {"messages": [{"role": "user", "content": TASK}], "temperature": 0, "max_tokens": 256}
    began = time.perf_counter()
    async with server.session.post("/v1/chat/completions", json=body | {"cache_salt": str(began)}) as reply:
        reply.raise_for_status()
        answers.add((await reply.json())["choices"][0]["message"]["content"])
    return {"copy and edit": time.perf_counter() - began}


async def load(command: str, server: Server) -> dict[str, float]:
    async with server.session.get("/health") as reply:
        port = reply.url.port
    began = time.perf_counter()
    process = await asyncio.create_subprocess_exec(*shlex.split(command.format(port=port)))
    if await process.wait():
        sys.exit(f"{command} failed.")
    return {command: time.perf_counter() - began}


async def measure(arguments: argparse.Namespace) -> None:
    serve, answers = ["ninelives", "serve", arguments.model], set[str]()
    config = json.dumps({"method": "ngram", "num_speculative_tokens": arguments.drafts})
    tasks: list[Callable[[Server], Awaitable[dict[str, float]]]] = [
        partial(load, one) for one in arguments.load
    ]
    ratios = defaultdict[str, list[float]](list)
    async with (
        start_server(serve) as plain,
        start_server([*serve, "--speculative-config", config]) as drafting,
    ):
        await asyncio.sleep(SETTLE_S)
        for task in [partial(edit, answers), *tasks]:
            for turn in range(arguments.rounds):
                order = (plain, drafting) if turn % 2 else (drafting, plain)
                seconds = {id(server): await task(server) for server in order}
                for name, without in seconds[id(plain)].items():
                    ratios[name].append(without / seconds[id(drafting)][name])
                    print(f"{name}: {without:.2f} s without drafts, {ratios[name][-1]:.2f}x with", flush=True)
    if len(answers) != 1:
        sys.exit("Drafts changed the answer.")
    print(*answers)
    for name, values in ratios.items():
        print(f"{name}: median {statistics.median(values):.2f}x, from {min(values):.2f} to {max(values):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--drafts", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--load", action="append", default=[], metavar="COMMAND")
    asyncio.run(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
