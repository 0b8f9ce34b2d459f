"""Learns the right answer to every call under every version of the weights, and holds each reply to it."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from ninelives.chaos.live.catalogue import Call
from ninelives.chaos.live.client import Reply, difference, send
from ninelives.chaos.live.record import Record
from ninelives.chaos.live.server import Server, ServerLost

BASELINE_CLIENTS = 4
_ABORTED = "A pause of the engine aborted this request."


class Judge:
    def __init__(self, front: Server, record: Record) -> None:
        self.record = record
        self._front = front
        self._baseline: dict[tuple[str, str], Reply] = {}  # by the call's name and the weights' version
        self._open: set[asyncio.Event] = set()

    async def learn(self, calls: Sequence[Call]) -> list[Reply]:
        """Raises ServerLost if one fails."""
        clients = asyncio.Semaphore(BASELINE_CLIENTS)

        async def learn_one(call: Call) -> Reply:
            async with clients:
                return await send(self._front.session, call, stream=False)

        replies = await asyncio.gather(*map(learn_one, calls))
        for call, reply in zip(calls, replies, strict=True):
            if reply.failure or not reply.answers:
                raise ServerLost(
                    f"With no fault injected, {call.name} failed: {reply.failure or 'no answer'}"
                )
            self._baseline[call.name, reply.weight_version] = reply
        return replies

    def baselines(self, calls: Sequence[Call]) -> list[Reply]:
        names = {call.name for call in calls}
        return [reply for (name, _), reply in self._baseline.items() if name in names]

    async def send(
        self,
        call: Call,
        *,
        stream: bool,
        to: Server | None = None,
        on_frame: Callable[[Reply], bool | None] = lambda reply: None,
        stall_s: float = 0.0,
    ) -> Reply:
        """Send a call that may fail. Whatever it does deliver must be right."""
        with self.open_call():
            session = (to or self._front).session
            reply = await send(session, call, stream=stream, on_frame=on_frame, stall_s=stall_s)
        self.compare(call, reply)
        return reply

    async def require_answer(self, call: Call, *, stream: bool, to: Server | None = None) -> Reply:
        self.require_success(call, reply := await self.send(call, stream=stream, to=to))
        return reply

    def require_success(self, call: Call, reply: Reply) -> None:
        record = self.record
        if reply.failure and _ABORTED in reply.failure and record.has_aborted_since(record.now_s()):
            record.traffic["calls aborted by a pause"] += 1
        elif reply.failure:
            record.add_violation("lost", f"{call.name}: {reply.failure}")
        elif not reply.is_abandoned:
            record.traffic["calls finished"] += 1
            record.features.update(call.features)
            record.features["with reasoning"] += any(one.reasoning for one in reply.answers.values())

    def compare(self, call: Call, reply: Reply) -> None:
        record = self.record
        record.traffic["tokens compared"] += reply.token_count
        record.traffic["keep-alives"] += reply.keep_alives
        if reply.answers or not (reply.failure or reply.is_abandoned):
            right = self._baseline.get((call.name, reply.weight_version))
            if found := difference(reply, right) if right else "there are no such weights":
                record.add_violation("changed", f"{call.name}, weights {reply.weight_version}: {found}")
        for answer in reply.answers.values():
            if call.format and answer.has_stopped_naturally:
                record.formats[call.format.name] += 1
                if not call.format.accepts(answer.text):
                    record.add_violation("malformed", f"{call.name}, {call.format.name}: {answer.text!r}")

    @contextmanager
    def open_call(self) -> Iterator[None]:
        self._open.add(ended := asyncio.Event())
        try:
            yield
        finally:
            self._open.remove(ended)
            ended.set()

    async def outlast_open_calls(self) -> None:
        """Each call has its own deadline."""
        for ended in list(self._open):
            await ended.wait()
