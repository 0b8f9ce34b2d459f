"""The clients of a run: ordinary, impatient, stalled, mistaken and hostile callers."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import cycle
from random import Random
from urllib.parse import urlsplit

from ninelives.chaos.live.catalogue import BAD_BODIES, FAULT_CALL, Call, make_catalogue, probes
from ninelives.chaos.live.client import Reply
from ninelives.chaos.live.fleet import Fleet
from ninelives.chaos.live.hostile_clients import HostileClient, costly_cases, run_for
from ninelives.chaos.live.judge import Judge
from ninelives.chaos.live.pictures import broken_files, with_pictures
from ninelives.chaos.live.protocols import in_other_protocols
from ninelives.chaos.live.stored import StoredResponses, follow_up

STALL_S = 15.0
REST_S = 0.5  # between the turns of a client whose calls may end at once
HOSTILE_CASE_S = 3.0
HOSTILE_REST_S = 30.0
_THROTTLED = "keep crashing the engine"


class Traffic:
    def __init__(self, fleet: Fleet, judge: Judge) -> None:
        options = self._options = fleet.options
        self.is_over = asyncio.Event()
        self._fleet, self._judge, self._record = fleet, judge, judge.record
        calls, bad_bodies = make_catalogue(options), list(BAD_BODIES)
        if options.media:
            calls = with_pictures(calls, options.seed, has_video=options.media == "video")
            bad_bodies = [*broken_files(), *BAD_BODIES]
        self._catalogue = calls + in_other_protocols(calls)
        self._bad_bodies = cycle(bad_bodies)
        self._stored = StoredResponses(fleet, judge)
        self._first_turns: list[tuple[Call, Reply]] = []

    async def record_first_turns(self) -> None:
        """Learn the right answers under the weights that are served now."""
        calls = [*self._catalogue, FAULT_CALL, *probes(self._options.adapters)]
        self._first_turns += zip(calls, await self._judge.learn(calls), strict=True)

    async def record_follow_ups(self) -> None:
        await self._judge.learn([follow_up(*turn) for turn in self._first_turns if turn[1].is_stored])

    async def run(self) -> None:
        """Keep the servers busy until `is_over`, then let every open call finish."""
        options = self._options
        async with asyncio.TaskGroup() as group:
            for index in range(options.clients):
                group.create_task(
                    self.repeat(partial(self._call, Random(f"{options.seed} client {index}")), 0)
                )
            group.create_task(self.repeat(partial(self._stall, Random(f"{options.seed} stalled"))))
            group.create_task(self.repeat(self._send_bad_request))
            group.create_task(self.repeat(self._stored.revisit_one, 4 * REST_S))
            if options.hostile:
                group.create_task(self._run_hostile_client())

    async def repeat(self, turn: Callable[[], Awaitable[None]], rest_s: float = REST_S) -> None:
        while not self.is_over.is_set():
            await turn()
            with suppress(TimeoutError):
                await asyncio.wait_for(self.is_over.wait(), rest_s)

    def _draw(self, random: Random, role: str) -> Call:
        tenant = f"{role}-{random.randrange(self._options.tenants or 1)}"
        return random.choice(self._catalogue)._replace(key=self._fleet.keys.get(tenant, ""))

    async def _call(self, random: Random) -> None:
        way = random.random()
        call = self._draw(random, "impatient" if way < 0.15 else "client")
        if way < 0.05:
            reply = await self._disconnect_after(call, random.uniform(0.01, 1))
        elif way < 0.8:
            reply = await self._stream(call, random.randint(1, 20) if way < 0.15 else None)
        else:
            reply = await self._judge.send(call, stream=False)
        self._record.traffic["disconnects"] += reply.is_abandoned
        if way < 0.15 and _THROTTLED in (reply.failure or ""):  # it has left before its solo replay too often
            self._record.traffic["impatient calls throttled"] += 1
        else:
            self._judge.require_success(call, reply)
        await self._stored.keep(call, reply)
        if reply.failure:  # a server that refuses at once must not make us spin
            await asyncio.sleep(REST_S)

    async def _stream(self, call: Call, disconnect_after_frames: int | None) -> Reply:
        last_s: float | None = None

        def on_frame(reply: Reply) -> bool:
            nonlocal last_s
            if last_s is not None:
                self._record.record_pause(last_s)
            last_s = self._record.now_s()
            return reply.frames == disconnect_after_frames

        return await self._judge.send(call, stream=True, on_frame=on_frame)

    async def _disconnect_after(self, call: Call, timeout_s: float) -> Reply:
        """Hang up on a timer, which catches a request in whatever state it is in."""
        with suppress(TimeoutError):
            return await asyncio.wait_for(self._judge.send(call, stream=False), timeout_s)
        return Reply(is_abandoned=True)

    async def _stall(self, random: Random) -> None:
        """Its calls are pinned, so they also sit out their replica's recoveries."""
        call = self._draw(random, "client")._replace(replica=random.randrange(self._options.replicas))
        stall_s = min(STALL_S, self._options.duration_s / 4)
        self._judge.require_success(call, await self._judge.send(call, stream=True, stall_s=stall_s))
        self._record.traffic["stalled reads"] += 1

    async def _send_bad_request(self) -> None:
        path, body, wanted = next(self._bad_bodies)
        with self._judge.open_call():
            reply = await self._fleet.front.ask("POST", path, body=body)
        if reply.status != wanted:
            got = reply.failure or reply.status
            self._record.add_violation("mishandled", f"the body {body[:60]!r} got {got}, not {wanted}")
        self._record.traffic["bad requests"] += 1

    async def _run_hostile_client(self) -> None:
        """It may be refused or dropped, but a 500 would be a bug."""
        record, cases = (
            self._record,
            cycle(costly_cases(self._fleet.keys["hostile"], self._options.budget_mib)),
        )

        async def run_case() -> None:
            client, case, began_s = (
                HostileClient(urlsplit(self._fleet.front.url).port or 0),
                next(cases),
                record.now_s(),
            )
            await run_for(HOSTILE_CASE_S, client.run(case))
            record.traffic["hostile calls"] += client.endings.total()
            if client.endings["500"] and not record.has_aborted_since(began_s):
                record.add_violation("mishandled", f"{case.name} got {dict(client.endings)}")

        await self.repeat(run_case, HOSTILE_REST_S)
