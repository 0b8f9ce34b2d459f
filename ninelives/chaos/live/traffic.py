"""The clients of a run: the baseline pass, then ordinary, impatient, stalled and mistaken callers."""

import asyncio
from contextlib import suppress
from random import Random

import aiohttp

from ninelives.chaos.live.catalogue import BAD_BODIES, FAULT_CALL, Call, make_catalogue
from ninelives.chaos.live.client import Reply, difference, send
from ninelives.chaos.live.pictures import broken_files, with_pictures
from ninelives.chaos.live.record import Record
from ninelives.chaos.live.server import ServerLost

BASELINE_CLIENTS = 4
STALL_S = 15.0
BAD_REQUEST_INTERVAL_S = 0.5


class Traffic:
    def __init__(self, session: aiohttp.ClientSession, record: Record) -> None:
        options = record.options
        self.is_over = False
        self._session = session
        self._catalogue, self._bad_bodies = make_catalogue(options.seed, options.calls), list(BAD_BODIES)
        if options.media:
            self._catalogue = with_pictures(self._catalogue, options.seed, has_video=options.media == "video")
            self._bad_bodies = [*broken_files(), *BAD_BODIES]
        self._record = record
        self._baseline: dict[str, Reply] = {}

    async def record_baseline(self) -> int:
        """Learn the right answer to every call, and return how many tokens that took."""
        calls = iter([*self._catalogue, FAULT_CALL])

        async def learn() -> None:
            for call in calls:
                self._baseline[call.name] = await send(self._session, call, stream=False)

        await asyncio.gather(*(learn() for _ in range(BASELINE_CLIENTS)))
        for name, reply in self._baseline.items():
            if reply.failure or not reply.token_count:
                raise ServerLost(f"With no fault injected, {name} failed: {reply.failure or 'no tokens'}")
        return sum(reply.token_count for reply in self._baseline.values())

    async def run(self) -> None:
        """Keep the server busy until `is_over`, then let every open call finish."""
        options = self._record.options
        async with asyncio.TaskGroup() as group:
            for index in range(options.clients):
                group.create_task(self._run_client(Random(f"{options.seed} client {index}")))
            group.create_task(self._run_stalled_client(Random(f"{options.seed} stalled")))
            group.create_task(self._send_bad_requests())

    async def send_and_compare(self, call: Call, *, stream: bool) -> Reply:
        """Send a call that may fail. Whatever it does deliver must be right."""
        reply = await send(self._session, call, stream=stream)
        self._compare(call, reply)
        return reply

    def require_success(self, call: Call, reply: Reply) -> None:
        if reply.failure:
            self._record.add_violation("lost", f"{call.name}: {reply.failure}")
        elif not reply.is_abandoned:
            self._record.traffic["calls finished"] += 1

    def _compare(self, call: Call, reply: Reply) -> None:
        self._record.traffic["tokens compared"] += reply.token_count
        self._record.traffic["keep-alives"] += reply.keep_alives
        if found := difference(reply, self._baseline[call.name]):
            self._record.add_violation("changed", f"{call.name}: {found}")
        for answer in reply.answers.values():
            if call.format and answer.has_stopped_naturally:
                self._record.formats[call.format.name] += 1
                if not call.format.accepts(answer.text):
                    self._record.add_violation(
                        "malformed", f"{call.name}, {call.format.name}: {answer.text!r}"
                    )

    async def _run_client(self, random: Random) -> None:
        while not self.is_over:
            call, way = random.choice(self._catalogue), random.random()
            if way < 0.05:
                await self._disconnect_after(call, random.uniform(0.01, 1))
                continue
            if way < 0.25:
                reply = await self.send_and_compare(call, stream=False)
            else:
                reply = await self._stream(call, random.randint(1, 20) if way < 0.35 else None)
            self.require_success(call, reply)
            if reply.failure:  # a server that refuses at once must not make us spin
                await asyncio.sleep(BAD_REQUEST_INTERVAL_S)

    async def _stream(self, call: Call, disconnect_after_tokens: int | None) -> Reply:
        last_s: float | None = None

        def on_frame(reply: Reply) -> bool:
            nonlocal last_s
            if last_s is not None:
                self._record.record_pause(last_s)
            last_s = self._record.now_s()
            return disconnect_after_tokens is not None and reply.token_count >= disconnect_after_tokens

        reply = await send(self._session, call, stream=True, on_frame=on_frame)
        self._record.traffic["disconnects"] += reply.is_abandoned
        self._compare(call, reply)
        return reply

    async def _disconnect_after(self, call: Call, timeout_s: float) -> None:
        """Hang up on a timer, which catches a request in whatever state it is in."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                self.require_success(call, await self.send_and_compare(call, stream=False))
                return
        self._record.traffic["disconnects"] += 1

    async def _run_stalled_client(self, random: Random) -> None:
        """Its calls are pinned, so they also sit out their replica's recoveries."""
        options = self._record.options
        stall_s = min(STALL_S, options.duration_s / 4)
        while not self.is_over:
            call = random.choice(self._catalogue)._replace(replica=random.randrange(options.replicas))
            reply = await send(self._session, call, stream=True, stall_s=stall_s)
            self._record.traffic["stalled reads"] += 1
            self._compare(call, reply)
            self.require_success(call, reply)
            await asyncio.sleep(BAD_REQUEST_INTERVAL_S)

    async def _send_bad_requests(self) -> None:
        headers, sent = {"Content-Type": "application/json"}, 0
        while not self.is_over:
            path, body, wanted = self._bad_bodies[sent % len(self._bad_bodies)]
            try:
                async with self._session.post(path, data=body, headers=headers) as response:
                    got = str(response.status)
            except (aiohttp.ClientError, TimeoutError) as error:
                got = type(error).__name__
            if got != str(wanted):
                self._record.add_violation("mishandled", f"the body {body[:60]!r} got {got}, not {wanted}")
            sent += 1
            self._record.traffic["bad requests"] += 1
            await asyncio.sleep(BAD_REQUEST_INTERVAL_S)
