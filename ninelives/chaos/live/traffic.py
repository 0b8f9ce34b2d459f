"""The clients of a run: the calm pass, then ordinary, impatient, stalled and mistaken callers."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from random import Random

import aiohttp

from ninelives.chaos.live.catalogue import BAD_BODIES, CARRIER, Call
from ninelives.chaos.live.client import Reply, difference, send
from ninelives.chaos.live.record import Record
from ninelives.chaos.live.server import ServerLost

CALM_CLIENTS = 4
STALL_S = 15.0
BAD_REQUEST_GAP_S = 0.5


class Traffic:
    def __init__(self, session: aiohttp.ClientSession, catalogue: Sequence[Call], record: Record) -> None:
        self.is_over = False
        self._session = session
        self._catalogue = catalogue
        self._record = record
        self._calm: dict[str, Reply] = {}

    async def record_calm(self) -> int:
        """Learn the right answer to every call, and return how many tokens that took."""
        calls = iter([*self._catalogue, CARRIER])

        async def learn() -> None:
            for call in calls:
                self._calm[call.name] = await send(self._session, call, stream=False)

        await asyncio.gather(*(learn() for _ in range(CALM_CLIENTS)))
        for name, reply in self._calm.items():
            if reply.failure or not reply.token_count:
                raise ServerLost(f"With no fault injected, {name} failed: {reply.failure or 'no tokens'}")
        return sum(reply.token_count for reply in self._calm.values())

    async def run(self) -> None:
        """Keep the server busy until `is_over`, then let every open call finish."""
        options = self._record.options
        async with asyncio.TaskGroup() as group:
            for index in range(options.clients):
                group.create_task(self._call_and_call(Random(f"{options.seed} client {index}")))
            group.create_task(self._stall(Random(f"{options.seed} stalled")))
            group.create_task(self._blunder())

    async def ask(self, call: Call, *, stream: bool) -> Reply:
        """Send a call that may fail. Whatever it does deliver must be right."""
        reply = await send(self._session, call, stream=stream)
        self._compare(call, reply)
        return reply

    def require(self, call: Call, reply: Reply) -> None:
        if reply.failure:
            self._record.accuse("lost", f"{call.name}: {reply.failure}")
        elif not reply.is_abandoned:
            self._record.traffic["calls finished"] += 1

    def _compare(self, call: Call, reply: Reply) -> None:
        self._record.traffic["tokens compared"] += reply.token_count
        self._record.traffic["keep-alives"] += reply.keep_alives
        if found := difference(reply, self._calm[call.name]):
            self._record.accuse("changed", f"{call.name}: {found}")
        for answer in reply.answers.values():
            if call.format and answer.has_ended_itself:
                self._record.formats[call.format.name] += 1
                if not call.format.admits(answer.text):
                    self._record.accuse("malformed", f"{call.name}, {call.format.name}: {answer.text!r}")

    async def _call_and_call(self, random: Random) -> None:
        while not self.is_over:
            call, way = random.choice(self._catalogue), random.random()
            if way < 0.05:
                await self._walk_away(call, random.uniform(0.01, 1))
                continue
            if way < 0.25:
                reply = await self.ask(call, stream=False)
            else:
                reply = await self._follow(call, random.randint(1, 20) if way < 0.35 else None)
            self.require(call, reply)
            if reply.failure:
                await asyncio.sleep(BAD_REQUEST_GAP_S)  # a server that refuses at once must not make us spin

    async def _follow(self, call: Call, patience_tokens: int | None) -> Reply:
        last_s: float | None = None

        def on_frame(reply: Reply) -> bool:
            nonlocal last_s
            if last_s is not None:
                self._record.note_gap(last_s)
            last_s = self._record.now_s()
            return patience_tokens is not None and reply.token_count >= patience_tokens

        reply = await send(self._session, call, stream=True, on_frame=on_frame)
        self._record.traffic["disconnects"] += reply.is_abandoned
        self._compare(call, reply)
        return reply

    async def _walk_away(self, call: Call, patience_s: float) -> None:
        """Hang up on a timer, which catches a request in whatever state it is in."""
        with suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                self.require(call, await self.ask(call, stream=False))
                return
        self._record.traffic["disconnects"] += 1

    async def _stall(self, random: Random) -> None:
        """Its calls are pinned, so they also sit out their replica's recoveries."""
        options = self._record.options
        stall_s = min(STALL_S, options.duration_s / 4)
        while not self.is_over:
            call = random.choice(self._catalogue)._replace(replica=random.randrange(options.replicas))
            reply = await send(self._session, call, stream=True, stall_s=stall_s)
            self._record.traffic["stalled reads"] += 1
            self._compare(call, reply)
            self.require(call, reply)
            await asyncio.sleep(BAD_REQUEST_GAP_S)

    async def _blunder(self) -> None:
        headers, sent = {"Content-Type": "application/json"}, 0
        while not self.is_over:
            path, body, wanted = BAD_BODIES[sent % len(BAD_BODIES)]
            try:
                async with self._session.post(path, data=body, headers=headers) as response:
                    got = str(response.status)
            except (aiohttp.ClientError, TimeoutError) as error:
                got = type(error).__name__
            if got != str(wanted):
                self._record.accuse("mishandled", f"the body {body[:60]!r} got {got}, not {wanted}")
            sent += 1
            self._record.traffic["bad requests"] += 1
            await asyncio.sleep(BAD_REQUEST_GAP_S)
