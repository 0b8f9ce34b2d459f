"""A reader of requests' logs. The engine never waits for it, and it holds nothing but cursors."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from copy import copy
from functools import partial
from typing import Self

import msgspec

from ninelives.actors.memory import ID_BYTES, Charge
from ninelives.actors.turns import Turns
from ninelives.errors import NinelivesError
from ninelives.lifecycle.costs import LOGPROB_BYTES, TOKEN_BYTES, score_bytes
from ninelives.lifecycle.cursor import Cursor
from ninelives.lifecycle.queue_timeout import QueueTimeout
from ninelives.lifecycle.record import MAX_DELTA_TOKENS, DeltaRecord, RequestRecord
from ninelives.lifecycle.request import Request
from ninelives.lifecycle.results import Choice, Delta, Result, Timings, Usage
from ninelives.lifecycle.states import ENDED, State
from ninelives.messages.weights import WeightVersion
from ninelives.parsers.base import merge_call_deltas
from ninelives.text.tokenizer import Tokenizer

REPLAYS_PER_PASS = 32  # deltas of a record, between which the loop does not run
READERS_PER_PASS = 16  # one that waits for its turn past the next step reads both tokens at once
_LEFT_EARLY = "The stream was left before its end, which cancelled it; read it inside its `async with` block."

Start = Callable[[RequestRecord | None], Awaitable[list[Request]]]


class Stream:
    """The deltas of one call. Use it with `async with`, then iterate.

    Entering validates and queues the call, and raises InvalidRequest, EngineBusy, RequestQuarantined or
    EngineFailed with nothing held. Iterating raises RequestFailed, EngineBusy or EngineFailed once the
    tokens from before the failure have been read, or InvalidRequest if a grammar proves too complex on the
    way or an answer fails its schema. Leaving frees whatever has not finished, and to read that afterwards
    raises RuntimeError. A stream that must give way in the host's memory budget loses what is unread.
    """

    hidden_tokens = 0  # how many of the latest delta's first tokens are its thinking or markup

    def __init__(
        self,
        start: Start,
        stop: Callable[[Sequence[Request], NinelivesError | None], None],
        tokenizer: Tokenizer,
        queue_timeout_s: float,
        turns: Turns,
        charge: Charge,  # `start` adds the prompts to it, and the stream the outputs
        timings: Callable[[Request], Timings],
        validate: Callable[[Request], Awaitable[None]],
        paused_s: Callable[[], float],  # for how long, in all, the engine has been paused
        is_excused: Callable[[], bool],  # from the queue's timeout, for as long again
    ) -> None:
        self.on_record: Callable[[DeltaRecord], None] | None = None  # gets each new delta as it is read
        self.max_delta_tokens = MAX_DELTA_TOKENS  # at 1, the deltas do not depend on when they are read
        self._recorded_version = ""  # another server may have another name for the same weights
        self._resumed: RequestRecord | None = None
        self._replays: deque[DeltaRecord] = deque()
        self._charge = charge
        self._charge.on_evict = self._on_evict
        self._token_bytes = TOKEN_BYTES
        self._find_timings = timings
        self._timings = Timings()
        self._ids: list[int] = []
        self._error: NinelivesError | None = None  # set if it had to give up its logs
        self._start: Start | None = start
        self._stop = stop
        self._piece = tokenizer.piece
        self._queue_timeout = QueueTimeout(queue_timeout_s, stop, paused_s, is_excused)
        self._turns = turns
        self._validate = validate
        self._requests: list[Request] = []
        self._first_samples: list[Request] = []  # one choice of each prompt
        self._prompt_tokens = self._tokens_read = self._reasoning_read = 0
        self._open: dict[int, Cursor] = {}
        self._changed: dict[int, None] = {}  # an ordered set of choices
        self._wake = asyncio.Event()
        self._is_lagging = False

    @property
    def request_ids(self) -> list[int]:
        """The engine's id for each choice, as incidents name them."""
        return list(self._ids)

    @property
    def prompt_token_ids(self) -> list[tuple[int, ...]]:
        """The prompt of each choice."""
        return [request.valid.prompt for request in self._requests]

    @property
    def pooled(self) -> list[bytes]:
        """What a pooling model has made of each input, in float32, once the stream has been read."""
        return [request.pooled for request in self._requests]

    @property
    def usage(self) -> Usage:
        """Counts the tokens that have been read so far."""
        cached_tokens = sum(request.cached_tokens for request in self._first_samples)
        return Usage(self._prompt_tokens, self._tokens_read, cached_tokens, self._reasoning_read)

    @property
    def timings(self) -> Timings:
        """Where the call's time went, once it has ended, and the incidents that touched it."""
        return self._timings

    @property
    def record(self) -> RequestRecord:
        """The call's record with no deltas. `on_record` gets those."""
        seeds = tuple(request.valid.sampling.seed for request in self._requests)
        first = self._requests[0].valid if self._requests else None
        local_time_s, files = (first.local_time_s, first.files) if first else (None, ())
        return RequestRecord(
            fingerprint=self._bind().fingerprint,
            seeds=seeds,
            weight_version=self.weight_version,
            local_time_s=local_time_s,
            files=files,
            media_fingerprint=first.media_fingerprint if first else "",
            adapter=first.adapter_digest if first else "",
        )

    @property
    def weight_version(self) -> str:
        """Of the call's weights. Once this or `record` has been read, an update can give it no others."""
        return self._recorded_version or self._bind().name

    @property
    def is_replaying(self) -> bool:
        """Whether the next delta is one of the record's."""
        return bool(self._replays)

    def resume(self, record: RequestRecord | None) -> Self:
        """Before entering: give the record's deltas again, and go on from there.

        Entering then raises OtherModel if the fingerprints differ, and InvalidRequest for a record that this
        call cannot have made.
        """
        self._resumed, self._recorded_version = record, record.weight_version if record else ""
        return self

    def piece(self, token_id: int) -> bytes:
        """A token's bytes, as in a Logprob. A prompt's first token has no Logprob to give them."""
        return self._piece(token_id)

    async def __aenter__(self) -> Self:
        start, self._start = self._start, None
        if start is None:
            raise RuntimeError("A stream can be entered only once.")
        try:
            self._requests = await start(self._resumed)
            self._ids = [request.id for request in self._requests]
            self._timings = self._find_timings(self._requests[0])
            if error := next((request.error for request in self._requests if request.error), None):
                raise copy(error)
        except BaseException:
            await self.__aexit__()
            raise
        self._token_bytes += score_bytes(self._requests[0].valid.sampling.logprobs)
        self._first_samples = [request for request in self._requests if request.valid.sample == 0]
        self._prompt_tokens = sum(len(request.valid.prompt) for request in self._first_samples)
        for index, request in enumerate(self._requests):
            cursor = self._open[index] = Cursor(request, self._piece)
            request.on_change = partial(self._on_change, index, cursor)
            if self._resumed:
                self._on_change(index, cursor)
        self._replays, self._resumed = deque(self._resumed.deltas if self._resumed else ()), None
        self._queue_timeout.start(self._requests)
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._release(None)

    def __aiter__(self) -> Self:
        if not self._ids:
            raise RuntimeError("Enter the stream with `async with` before iterating.")
        return self

    async def __anext__(self) -> Delta:
        while self._open:
            if self._is_lagging:
                self._is_lagging = False
                await asyncio.sleep(0)
            elif self._replays:
                if delta := await self._replay():
                    return delta
            elif not self._changed:
                self._wake.clear()
                await self._wake.wait()
            elif (cursor := self._open[next(iter(self._changed))]).needs_validation:
                await self._validate_answer(cursor)
            elif delta := self._read(next(iter(self._changed))):
                return delta
        if self._error:
            raise copy(self._error)
        raise StopAsyncIteration

    async def result(self) -> Result:
        """Read the rest of the stream, and add up each choice's deltas. Raises as iterating does."""
        self._charge_for_result()
        choices: list[Choice] = []
        for index, request in enumerate(self._requests):
            prompt = choices[-1].prompt_token_ids if request.valid.sample else list(request.valid.prompt)
            choices.append(Choice(index=index, prompt_token_ids=prompt))
        texts: list[list[str]] = [[] for _ in choices]
        reasonings: list[list[str]] = [[] for _ in choices]
        async for delta in self:
            choice = choices[delta.index]
            reasonings[delta.index].append(delta.reasoning)
            choice.tool_calls += delta.tool_calls
            texts[delta.index].append(delta.text)
            choice.token_ids += delta.token_ids
            choice.weight_version = delta.weight_version
            choice.logprobs += delta.logprobs
            choice.prompt_logprobs += delta.prompt_logprobs
            if delta.finish_reason:
                choice.reasoning, choice.text = "".join(reasonings[delta.index]), "".join(texts[delta.index])
                choice.tool_calls = merge_call_deltas(choice.tool_calls)
                choice.finish_reason, choice.stop_reason = delta.finish_reason, delta.stop_reason
        return Result(**msgspec.structs.asdict(choices[0]), choices=choices, usage=self.usage)

    def _bind(self) -> WeightVersion:
        if not self._requests:
            return WeightVersion()
        self._requests[0].is_bound = True
        return self._requests[0].weights

    def _charge_for_result(self) -> None:
        """A result has its own copy of the prompts and of every score."""
        size_bytes, more = self._prompt_tokens * ID_BYTES // 4, 0
        for cursor in self._open.values():
            valid = cursor.request.valid
            more = score_bytes(valid.sampling.logprobs, LOGPROB_BYTES)
            size_bytes += cursor.charged_tokens * more
            size_bytes += len(valid.prompt) * score_bytes(valid.sampling.prompt_logprobs, LOGPROB_BYTES)
        self._token_bytes += more
        self._charge.grow(size_bytes)

    def _on_evict(self) -> None:
        if self._ids:  # until then, the refusal of its next charge ends it
            asyncio.get_running_loop().call_soon(self._drop_logs)  # an exchange may be under way

    def _drop_logs(self) -> None:
        """The memory is needed whether or not anyone reads, so what is unread is lost."""
        self._error = self._charge.account.error if self._open else None
        self._release(self._error)
        self._requests, self._first_samples, self._open, self._changed = [], [], {}, {}
        self._replays.clear()
        self._wake.set()

    def _release(self, error: NinelivesError | None) -> None:
        self._queue_timeout.cancel()
        self._stop(self._requests, error)
        for request in self._requests:
            request.on_change = lambda: None  # breaks the cycle, so that the log is freed at once
        self._charge.release()

    async def _validate_answer(self, cursor: Cursor) -> None:
        await self._validate(cursor.request)
        cursor.is_validated = True

    def _on_change(self, index: int, cursor: Cursor) -> None:
        """The request supervisor calls it, within an exchange, when a choice has output or has ended."""
        request = cursor.request
        if len(request.tokens) >= cursor.charged_tokens and not request.error:
            try:
                self._charge.grow(cursor.next_charge_bytes(self._token_bytes))
            except NinelivesError as error:
                self._charge.account.evict(error)
        if request.error:
            # The call fails as a whole, so its other choices must not run on behind a slow reader.
            asyncio.get_running_loop().call_soon(self._stop, self._requests, request.error)
        if not self._changed:
            self._turns.call(self._wake.set)
        self._changed[index], request.wake_at = None, cursor.charged_tokens

    async def _replay(self) -> Delta | None:
        """The record's next delta, or None after a wait, in which anything may have happened."""
        recorded = self._replays[0]
        cursor = self._open[recorded.index]
        if recorded.is_last and cursor.needs_validation:
            await self._validate_answer(cursor)
            return None
        self._replays.popleft()
        self._is_lagging = len(recorded.token_ids) > 1 or not len(self._replays) % REPLAYS_PER_PASS
        delta = Delta(index=recorded.index, weight_version=self.weight_version)
        cursor.read_prompt_scores(delta, len(recorded.prompt_scores))
        self._read_tokens(cursor, delta, len(recorded.token_ids))
        if recorded.is_last:
            self._changed.pop(recorded.index, None)
            self._finish(cursor.request, delta)
        return delta

    def _read(self, index: int) -> Delta | None:
        cursor = self._open[index]
        delta = self._read_new(index, cursor)
        if delta and self.on_record:
            self.on_record(cursor.record(delta))
        return delta

    def _read_new(self, index: int, cursor: Cursor) -> Delta | None:
        """What a choice has added, or None if that is nothing. It stays changed while more is unread."""
        del self._changed[index]
        request = cursor.request
        request.wake_at = 0
        delta = Delta(index=index, weight_version=self._recorded_version or request.weights.name)
        if cursor.prompt_scores < len(request.prompt_scores):
            cursor.read_prompt_scores(delta, MAX_DELTA_TOKENS)
        if cursor.prompt_scores == len(request.prompt_scores):
            end = cursor.tokens + self.max_delta_tokens
            end = request.splitter.delta_end(cursor.tokens, end) if request.splitter else end
            self._read_tokens(cursor, delta, end - cursor.tokens)
        unread_delta = delta if delta.token_ids or delta.prompt_logprobs else None
        if cursor.prompt_scores < len(request.prompt_scores) or cursor.tokens < len(request.tokens):
            self._changed[index], self._is_lagging = None, True
        elif request.state in ENDED:
            if request.state is State.FINISHED:
                return self._finish(request, delta)
            self._changed[index] = None  # this read or the next raises, and so does every later one
            if unread_delta is None:
                # A copy, since many calls may share the error and each would add to its traceback.
                raise copy(request.error) or RuntimeError(_LEFT_EARLY)
        return unread_delta

    def _read_tokens(self, cursor: Cursor, delta: Delta, most: int) -> None:
        start = cursor.tokens
        cursor.read_tokens(delta, most)
        self._tokens_read += cursor.tokens - start
        if splitter := cursor.request.splitter:
            reasoning_tokens, self.hidden_tokens = splitter.counts(start, cursor.tokens)
            self._reasoning_read += reasoning_tokens

    def _finish(self, request: Request, delta: Delta) -> Delta:
        if request.splitter and (trailing_text := request.splitter.trailing_text):
            if delta.tool_calls:  # within a delta text comes first, so this must wait for the next
                self._changed[delta.index] = None
                return delta
            delta.text += trailing_text
        del self._open[delta.index]
        delta.finish_reason, delta.stop_reason = request.finish_reason, request.stop_reason
        has_calls = request.splitter and request.splitter.has_calls
        if has_calls and (delta.finish_reason, delta.stop_reason) == ("stop", None):
            delta.finish_reason = "tool_calls"
        return delta
