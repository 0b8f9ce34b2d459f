"""Kills a busy server at random moments, and checks that it keeps every response that it acknowledged.

python benchmarks/durability.py MODEL [--kills 200] [--seed 0]
"""

import argparse
import asyncio
import json
import os
import shutil
import signal
import sqlite3
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

import openai

from ninelives.actors.child import child_environment, module_command

Json = dict[str, Any]

CLIENTS = 6
MAX_LIFE_S = 1.2  # of a server that is ready
EARLY_KILLS = 0.15  # the share that come while it opens the store or loads
TIMEOUT_S = 300.0


@dataclass
class Ledger:
    """What the clients were told."""

    ended: dict[str, Json] = field(default_factory=dict)
    background: dict[str, list[Json]] = field(default_factory=dict)  # with the events that were read
    deleted: set[str] = field(default_factory=set)
    continued: int = 0
    faults: list[str] = field(default_factory=list)


class Server:
    def __init__(self, process: asyncio.subprocess.Process, ledger: Ledger) -> None:
        self.url, self.is_ready = "", asyncio.Event()
        self._process, self._ledger = process, ledger

    async def read_log(self) -> None:
        line = b""
        async for line in self._process.stderr or ():
            with suppress(ValueError):
                event = json.loads(line)
                self.url = event.get("url", self.url)
                self._ledger.continued += event["event"] == "background response continued"
                if event["event"] == "Application startup complete.":
                    self.is_ready.set()
                if event.get("level") == "error":
                    self._ledger.faults.append(f"The server logged {event}")
        if await self._process.wait() != -signal.SIGKILL:
            raise RuntimeError(f"The server exited by itself: {line.decode()}")

    def kill(self) -> None:
        """Not by `Process.kill`, which may reap it before asyncio has its status."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, signal.SIGKILL)

    def client(self) -> openai.AsyncOpenAI:
        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key="key", max_retries=0, timeout=TIMEOUT_S)


@asynccontextmanager
async def serving(model: str, folder: Path, ledger: Ledger) -> AsyncIterator[Server]:
    flags = ["--port", "0", "--api-key", "key", "--no-warm-spare", "--state-dir", str(folder)]
    command = module_command("ninelives", "serve", model, "--host", "127.0.0.1", *flags)
    process = await asyncio.create_subprocess_exec(
        *command, stderr=asyncio.subprocess.PIPE, env=child_environment()
    )
    server = Server(process, ledger)
    async with asyncio.timeout(TIMEOUT_S), asyncio.TaskGroup() as group:
        group.create_task(server.read_log())
        try:
            yield server
        finally:
            server.kill()


async def call(client: openai.AsyncOpenAI, ledger: Ledger, random: Random) -> None:
    kind = random.choice(["plain", "follow-up", "stream", "background", "background stream", "delete"])
    known = random.choice(list(ledger.ended)) if ledger.ended else None
    if kind == "delete" and known:
        del ledger.ended[known]  # until the reply, it may be there or not
        await client.responses.delete(known)
        ledger.deleted.add(known)
        return
    ask: Json = {
        "model": "",
        "input": "Tell me a story.",
        "max_output_tokens": random.randint(1, 250 if "background" in kind else 20),
        "background": "background" in kind,
        "truncation": "auto",
        "tools": [{"type": "web_search", "note": "x" * random.choice([1, 1, 1, 5000, 100_000])}],
        "extra_body": {"ignore_eos": True},
    }
    if kind == "follow-up":
        ask["previous_response_id"] = known
    if "stream" in kind:
        seen: list[Json] = []
        async with await client.responses.create(**ask, stream=True) as events:
            async for event in events:
                seen.append(event.to_dict(warnings=False))
                if ask["background"]:
                    ledger.background[seen[0]["response"]["id"]] = seen
        response = seen[-1].get("response", {})
    else:
        response = (await client.responses.create(**ask)).to_dict(warnings=False)
    if ask["background"]:
        if "stream" not in kind:
            ledger.background[response["id"]] = []
    elif response.get("store") and response["status"] in ("completed", "incomplete"):
        ledger.ended[response["id"]] = response


async def keep_calling(client: openai.AsyncOpenAI, ledger: Ledger, random: Random, server: Server) -> None:
    while server.is_ready.is_set():
        try:
            await call(client, ledger, random)
        except openai.NotFoundError:
            continue  # another client has deleted what it follows
        except Exception as error:
            if server.is_ready.is_set():
                ledger.faults.append(f"A call failed before the kill: {error!r}")


async def check(client: openai.AsyncOpenAI, ledger: Ledger) -> None:
    for name in ledger.deleted:
        with suppress(openai.NotFoundError):
            await client.responses.retrieve(name)
            ledger.faults.append(f"{name} was deleted, and is back.")
    for name in (*ledger.ended, *ledger.background):
        try:
            while (response := await client.responses.retrieve(name)).status in ("queued", "in_progress"):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
        except openai.NotFoundError:
            ledger.faults.append(f"{name} is lost.")
            continue
        stored = response.to_dict(warnings=False)
        if stored != ledger.ended.get(name, stored):
            ledger.faults.append(f"{name} has changed.")
        if name in ledger.background and stored["usage"] is None:
            ledger.faults.append(f"{name} is {response.status}: {response.error}")
        if seen := ledger.background.get(name):
            rest = await client.responses.retrieve(name, stream=True, starting_after=len(seen) - 1)
            events = seen + [event.to_dict(warnings=False) async for event in rest]
            whole = await client.responses.retrieve(name, stream=True)
            if events != [event.to_dict(warnings=False) async for event in whole]:
                ledger.faults.append(f"The events of {name} are not those that its client read.")
            if "".join(event.get("delta", "") for event in events) != response.output_text:
                ledger.faults.append(f"The events of {name} do not add up to its text.")


def check_files(folder: Path, ledger: Ledger) -> None:
    """In a copy, so that the next server finds them as the kill has left them."""
    if (folder / "responses" / "store.sqlite").exists():
        with tempfile.TemporaryDirectory() as copy:
            shutil.copytree(folder / "responses", copy, dirs_exist_ok=True)
            with closing(sqlite3.connect(Path(copy, "store.sqlite"))) as connection:
                if (verdict := connection.execute("PRAGMA integrity_check").fetchall()) != [("ok",)]:
                    ledger.faults.append(f"The store is damaged: {verdict}")


async def run(model: str, kills: int, seed: int) -> Ledger:
    ledger, moments, random = Ledger(), Random(seed), Random(seed)
    start_s, clock = 0.0, asyncio.get_running_loop().time
    with tempfile.TemporaryDirectory() as state:
        for kill in range(1, kills + 1):
            async with serving(model, Path(state), ledger) as server:
                if start_s and moments.random() < EARLY_KILLS:
                    await asyncio.sleep(moments.uniform(0, start_s))
                else:
                    began = clock()
                    await server.is_ready.wait()
                    start_s = clock() - began
                    async with server.client() as client, asyncio.TaskGroup() as group:
                        for _ in range(CLIENTS):
                            group.create_task(keep_calling(client, ledger, random, server))
                        await asyncio.sleep(moments.uniform(0, MAX_LIFE_S))
                        server.is_ready.clear()
                        server.kill()
            check_files(Path(state), ledger)
            if not kill % 20:
                print(f"{kill} kills, {len(ledger.faults)} faults", file=sys.stderr)
        async with serving(model, Path(state), ledger) as server:
            await server.is_ready.wait()
            async with server.client() as client:
                await check(client, ledger)
    return ledger


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    ledger = asyncio.run(run(arguments.model, arguments.kills, arguments.seed))
    print(
        f"{arguments.kills} kills: {len(ledger.ended)} responses kept, {len(ledger.background)} in the "
        f"background with {ledger.continued} takeovers, {len(ledger.deleted)} deleted, "
        f"{len(ledger.faults)} faults"
    )
    sys.exit("\n".join(ledger.faults) or None)


if __name__ == "__main__":
    main()
