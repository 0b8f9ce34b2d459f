"""Decides which spans are encoded in each step, and for whom.

Encoding counts as prefill: a span's FLOPs are turned into tokens, and a row with no tokens stands for a part
of them. So budgets, turns, pacing and the blame for a crash apply to it as they do to a chunk.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice, takewhile
from math import ceil, inf

import msgspec

from ninelives.messages.base import Message
from ninelives.messages.media import MediaSpan, spans_from
from ninelives.messages.reports import SpansEncoded
from ninelives.messages.steps import Encode
from ninelives.scheduler.encoder_cache import EncoderCache
from ninelives.scheduler.sequence import Sequence
from ninelives.scheduler.spans import Spans
from ninelives.specs.encoder import lane_of

MAX_PIXEL_BYTES_PER_STEP = 32 << 20  # past this, no further span begins
PIECES_PER_STEP = 4  # the tower stops only between pieces, so a step may overrun by one


class EncoderPolicy(msgspec.Struct, frozen=True, kw_only=True):
    span_flops: Callable[[int], int] = lambda tokens: 0
    token_flops: int = 1  # of the language model
    max_step_flops: float = inf  # beside running streams
    cache_tokens: int = 0
    is_bidirectional: bool = False


class Encoder:
    def __init__(self, policy: EncoderPolicy, replica: int) -> None:
        self._policy = policy
        self._replica = replica
        self._cache = EncoderCache(policy.cache_tokens)
        self._running: dict[Sequence, Spans] = {}  # those with spans left
        self._followers: dict[Sequence, tuple[Sequence, int]] = {}  # each waits for another to get so far
        self._turns = count(1)
        self._step_tokens = 0
        self._pixel_bytes = 0  # in the plan that is being made
        self._encoded = self._cache_hits = 0  # since the last report

    def admit(self, sequence: Sequence, cached_tokens: int) -> tuple[MediaSpan, ...]:
        """Return its spans as the worker knows them. Those within its hit need no encoding."""
        job = sequence.job
        if not job.key.media:
            return ()
        scoped = job.key.scoped_media()
        if left := deque(spans_from(scoped, cached_tokens)):
            pixels = {
                new.digest: job.pixels[old.digest] for old, new in zip(job.key.media, scoped, strict=True)
            }
            spans = Spans(left, pixels, self._policy.is_bidirectional, next(self._turns))
            sequence.spans = self._running[sequence] = spans
        return scoped

    def forget(self, sequence: Sequence, *, corrupt: bool) -> None:
        self._followers.pop(sequence, None)
        if spans := self._running.pop(sequence, None):
            for encoding in spans.held:
                self._cache.release(encoding)
        for span in sequence.job.key.scoped_media() if corrupt else ():
            self._cache.discard(span)

    def note_wait(self, sequence: Sequence) -> None:
        """The pool has made it wait, perhaps for a prefix with a picture that an older request is at."""
        key = sequence.job.key
        for leader in self._running if key.media else ():
            pairs = zip(key.media, leader.job.key.media, strict=False)
            end = max((own.end for own, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)), default=0)
            if (
                end > leader.planned
                and leader.request < sequence.request
                and leader.job.key.scope() == key.scope()
            ):
                self._followers[sequence] = leader, end

    def without_followers(self, line: list[Sequence]) -> list[Sequence]:
        """Such a wait may take minutes, so those behind it pass."""
        if not self._followers:
            return line
        self._followers = {
            follower: (leader, end)
            for follower, (leader, end) in self._followers.items()
            if leader in self._running and leader.planned < end
        }
        return [sequence for sequence in line if sequence not in self._followers]

    def runnable(self, running: list[Sequence], step_tokens: int) -> list[Sequence]:
        """Hand out the free lanes, and leave out the requests that can do nothing until they get one."""
        if not self._running:
            return running
        self._step_tokens = step_tokens
        waiting = [(one, span) for one in self._running if (span := self._hold_next(one))]
        for sequence, _ in sorted(waiting, key=lambda pair: self._turn(*pair)):
            if (span := self._hold_next(sequence)) and self._cache.can_begin(span):
                self._begin(sequence, span)
        for sequence, spans in self._running.items():
            spans.work = self._wanted_work(sequence, spans)
        return [
            one
            for one in running
            if not one.spans or one.spans.work or one.spans.chunk_end(one.length) > one.planned
        ]

    def plan(self, sequences: Iterable[Sequence]) -> tuple[tuple[bytes, ...], tuple[Encode, ...]]:
        """Return the evictions and the encodes of a step in which these have just been given rows."""
        self._pixel_bytes = 0
        own = [(one, one.spans) for one in sequences if one.spans]
        encodes = tuple(encode for sequence, spans in own for encode in self._encode(sequence, spans))
        evictions = self._cache.take_evictions()
        for sequence, spans in own:  # only now, or the step could evict what its own rows read
            while spans.left and spans.left[0].end <= sequence.planned:
                spans.left.popleft()
                self._cache.release(spans.held.popleft())
            if not spans.left:
                sequence.spans = None
                del self._running[sequence]
        return evictions, encodes

    def report(self) -> list[Message]:
        counts, self._encoded, self._cache_hits = (self._encoded, self._cache_hits), 0, 0
        return [SpansEncoded(self._replica, *counts)] if any(counts) else []

    def _is_due(self, sequence: Sequence, span: MediaSpan) -> bool:
        """Text before a long span is computed first, since other requests may be waiting for that prefix."""
        return span.start <= sequence.planned or span.end <= sequence.planned + self._step_tokens

    def _hold_next(self, sequence: Sequence) -> MediaSpan | None:
        """Hold the encodings that there are for its next chunk. Return the span to begin next, if any."""
        spans = self._running[sequence]
        while (span := spans.first_unheld) and self._is_due(sequence, span):
            if spans.held and not spans.held[-1].is_finished:
                break
            if (encoding := self._cache.hold(span)) is None:
                return span
            spans.held.append(encoding)
            self._cache_hits += 1
        return None

    def _turn(self, sequence: Sequence, span: MediaSpan) -> tuple[int, int]:
        """Tenants take turns at each lane, and so do a tenant's requests."""
        own = self._running[sequence].turn
        return max(own, sequence.call.tenant.lane_turns.get(lane_of(span.length), 0)), own

    def _begin(self, sequence: Sequence, span: MediaSpan) -> None:
        spans = self._running[sequence]
        spans.held.append(self._cache.begin(span, self._work(span)))
        spans.turn = sequence.call.tenant.lane_turns[lane_of(span.length)] = next(self._turns)

    def _work(self, span: MediaSpan) -> int:
        return max(ceil(self._policy.span_flops(span.length) / self._policy.token_flops), 1)

    def _wanted_work(self, sequence: Sequence, spans: Spans) -> int:
        """The rest of the span that it is at, and the further ones that one step could finish."""
        if not spans.held or spans.held[-1].is_finished:
            return 0
        work = spans.held[-1].work - spans.held[-1].done
        for span in islice(spans.left, len(spans.held), None):
            more = 0 if span in self._cache else self._work(span)
            if work + more > self._step_tokens or not self._is_due(sequence, span):
                break
            work += more
        return work

    def _encode(self, sequence: Sequence, spans: Spans) -> Iterator[Encode]:
        """Spend the work that its row was granted. It takes a lane out of turn only for a whole span."""
        left, policy = spans.work, self._policy
        piece_flops = min(self._step_tokens * policy.token_flops, policy.max_step_flops) / PIECES_PER_STEP
        while left and not (encoding := spans.held[-1]).is_finished:
            pixels = b"" if encoding.done else spans.pixels[encoding.digest]
            if pixels and self._pixel_bytes >= MAX_PIXEL_BYTES_PER_STEP:
                return
            self._pixel_bytes += len(pixels)
            left -= (work := min(left, encoding.work - encoding.done))
            self._cache.advance(encoding, work)
            self._encoded += encoding.is_finished
            span = spans.left[len(spans.held) - 1]
            yield Encode(sequence.lease, span, work, encoding.done / encoding.work, pixels, piece_flops)
            following = self._hold_next(sequence)
            if following and self._work(following) <= left and self._cache.can_begin(following):
                self._begin(sequence, following)
