"""A response while it runs: what it is charged, how it is fed, and its task if it is in the background."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial

from ninelives import Delta, DeltaRecord, EngineFailed, NinelivesError, Stream
from ninelives.actors.memory import Charge
from ninelives.http.outcome import CLIENT_GONE, Outcome
from ninelives.http.responses.output import Response
from ninelives.http.responses.request import Item, ResponsesBody
from ninelives.http.responses.store import Entry, Store
from ninelives.http.responses.tools import Target

Feed = Callable[[Delta], None]

ECHO_COPIES = 5  # of the fields that a response repeats, as its first two events are made and sent
FRAME_BYTES = 64  # beside its text
DELTA_BYTES = 192  # of a record's delta, whose tokens and scores are the stream's own
LOGPROB_BYTES = 600  # one value as JSON, in the response and in its last events
TOOL_BYTES = 8 << 10  # as a function, with a few copies of its namespace's name
TARGET_BYTES = 320  # beside its names


def tools_bytes(body: ResponsesBody, items: Sequence[Item]) -> int:
    """What the call's tools may take, counting each member of a namespace and each repeat."""
    tools = [*body.tools, *(tool for item in items for tool in item.tools or ())]
    members = sum(len(members) for tool in tools if isinstance(members := tool.get("tools"), list))
    return TOOL_BYTES * (len(tools) + members)


def targets_bytes(targets: Mapping[str, Target]) -> int:
    return sum(TARGET_BYTES + 8 * len(name) for name in targets)


async def add(store: Store, entry: Entry, stream: Stream, held: AsyncExitStack, *, is_streamed: bool) -> Feed:
    """Add a response to the store, where it runs until `held` closes. Return what feeds it deltas."""
    response = entry.response
    copies = held.enter_context(entry.charge.account.charge())
    store.add(entry)
    held.callback(_end, store, entry)
    await copies.reserve((ECHO_COPIES if is_streamed else 2) * response.echoed_bytes)
    if entry.is_background and is_streamed:
        entry.frames = []
        response.emit = partial(_record_frame, entry, entry.frames)
        response.create()
    return partial(_feed, response, stream, copies)


def start(
    entry: Entry,
    stream: Stream,
    feed: Feed,
    held: AsyncExitStack,
    outcome: Outcome,
    log: Callable[[Outcome], None],
) -> None:
    """Run the response in a background task, which owns `held`."""
    if entry.deltas is not None:
        stream.on_record = partial(_record_delta, entry, entry.deltas)
        if entry.is_streamed:  # a client may be ahead of the disk, so another server must cut the same events
            stream.max_delta_tokens = 1
    entry.task = asyncio.create_task(_run(entry, stream, feed, held, outcome, log))


async def _run(
    entry: Entry,
    stream: Stream,
    feed: Feed,
    held: AsyncExitStack,
    outcome: Outcome,
    log: Callable[[Outcome], None],
) -> None:
    try:
        async with held:
            try:
                entry.response.begin()
                async for delta in stream:
                    feed(delta)
                outcome.end(200)
            except Exception as error:
                if isinstance(error, EngineFailed) and entry.deltas is not None:
                    entry.is_suspended = True
                else:
                    entry.response.fail(outcome.fail(error))
    finally:
        if entry.is_suspended:
            outcome.end(503, "It is left to the next server.")
        outcome.end(CLIENT_GONE, "It was cancelled.")
        log(outcome)


def _feed(response: Response, stream: Stream, charge: Charge, delta: Delta) -> None:
    if scores := delta.logprobs:
        charge.grow(LOGPROB_BYTES * len(scores) * (1 + len(scores[0].top)))
    response.feed(delta, stream.usage, stream.hidden_tokens)


def _end(store: Store, entry: Entry) -> None:
    if not entry.is_suspended:
        entry.response.cancel()  # if nothing else has ended it
    entry.task = None  # a cancelled task would keep its stream, and so the prompt
    store.end(entry)


def _record_frame(entry: Entry, frames: list[bytes], frame: bytes) -> None:
    _grow(entry, FRAME_BYTES + len(frame))
    frames.append(frame)
    entry.changed.set()


def _record_delta(entry: Entry, deltas: list[DeltaRecord], delta: DeltaRecord) -> None:
    _grow(entry, DELTA_BYTES)
    deltas.append(delta)


def _grow(entry: Entry, size_bytes: int) -> None:
    """Charge more for a response.

    If that is refused, the account is evicted, and its stream then fails the response.
    """
    try:
        entry.charge.grow(size_bytes)
    except NinelivesError as error:
        entry.charge.account.evict(error)
        entry.uncharged_bytes += size_bytes
