"""Times one stream on a copy-and-edit task through HTTP, with n-gram drafts and without, turn by turn.

python bench/speculation.py [MODEL] [--drafts 5] [--rounds 5] [--load 'COMMAND {port}']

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

SOURCE = """def summarise(orders, tax_rate):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        price = order["quantity"] * order["unit_price"]
        if order.get("coupon"):
            price -= min(price, order["coupon"]["amount"])
        customer = order["customer"].strip().lower()
        totals[customer] = totals.get(customer, 0) + price * (1 + tax_rate)
    ranked = sorted(totals.items(), key=lambda pair: pair[1], reverse=True)
    for place, (customer, total) in enumerate(ranked, 1):
        print(f"{place:>3}. {customer:<20} {total:10.2f}")
    return ranked
"""
TASK = f"Add type hints and a docstring to this function. Reply with the code only.\n\n{SOURCE}"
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
