"""The scheduler's view of one request, for the life of one lease."""

from msgspec.structs import replace

from ninelives.messages.grammar import Grammar
from ninelives.messages.media import MediaSpan
from ninelives.messages.requests import Job, Output
from ninelives.messages.scheduling import Commit, ExtendLease, OpenLease
from ninelives.messages.steps import CompileGrammar, Opening, Row, RowResult
from ninelives.scheduler.holders import Call
from ninelives.scheduler.spans import Spans


class Sequence:
    """Prefill and decode are one rule: compute until `planned` catches up with `length`."""

    __slots__ = (
        "awaits_grammar",
        "call",
        "call_number",
        "committed",
        "drafts",
        "has_given_way",
        "is_known_to_worker",
        "job",
        "last_step",
        "lease",
        "length",
        "max_length",
        "output",
        "planned",
        "prefilled",
        "request",
        "slack",
        "spans",
        "stops",
        "tokens",
    )

    def __init__(self, job: Job, lease: int, call: Call) -> None:
        self.job = job
        self.request, self.stops = job.request, job.sampling.stop_token_ids  # each row needs them
        self.tokens = job.key.tokens  # the log as it was submitted
        self.lease = lease
        self.call, self.call_number = call, call.number
        self.output: list[int] = []  # what retired steps have added to the job's log
        self.length = len(self.tokens)  # of the log after the steps in flight, if they accept no draft
        self.slack = 0  # drafts in flight
        self.max_length = job.max_length
        self.planned = 0  # positions that are computed, or will be by the steps in flight
        self.prefilled = 0  # positions of the job's log that retired chunks have computed
        self.committed = 0  # positions that the pool has been told of
        self.last_step = 0  # the last step that has a row of it; 0 while it waits
        self.drafts = 0  # the most in one row
        self.awaits_grammar = bool(job.sampling.grammar and job.sampling.grammar.spec)
        self.is_known_to_worker = False
        self.has_given_way = False  # to a newcomer, in an earlier lease
        self.spans: Spans | None = None  # while it runs, and has pictures left to compute

    @property
    def known(self) -> int:
        """The length of the log after the retired steps."""
        return len(self.tokens) + len(self.output)

    @property
    def computed(self) -> int:
        """The positions that retired steps have computed."""
        return self.known - 1 if self.output else self.prefilled

    @property
    def is_finishing(self) -> bool:
        """It needs no more rows, and its request is about to withdraw it."""
        return self.length >= self.max_length

    @property
    def is_decoding(self) -> bool:
        return self.planned >= len(self.tokens)

    def open_lease(self, *, shares_pages: bool) -> OpenLease:
        job = self.job
        key = job.key if shares_pages else replace(job.key, salt=f"request {self.request}")
        # Logits come from the position before, so that one is computed even if it is cached.
        first_logits = job.score_from if job.score_from < job.prompt_length else len(self.tokens)
        return OpenLease(
            self.lease, key, job.max_length, first_logits - 1, job.prompt_length, job.hints, self.request
        )

    def compile_grammar(self) -> CompileGrammar:
        job, self.is_known_to_worker = self.job, True
        return CompileGrammar(self.lease, job.sampling.grammar or Grammar(), self.tokens[job.prompt_length :])

    def admit(
        self,
        cached_tokens: int,
        page_size: int,
        media: tuple[MediaSpan, ...],
        slot: int = -1,
        snapshot: int = -1,
    ) -> Opening:
        job = self.job
        self.prefilled, self.committed = cached_tokens, cached_tokens - cached_tokens % page_size
        self.is_known_to_worker = True
        return Opening(
            self.lease,
            self.tokens,
            job.prompt_length,
            job.sampling,
            job.score_from,
            slot,
            snapshot,
            job.max_length,
            media=media,
            pair_start=job.pair_start,
            adapter=job.key.adapter,
        )

    def extend_lease(self, end: int) -> ExtendLease:
        """Only a row that follows a sampled token has drafts, and no row reaches the log's last token."""
        if not self.drafts or self.length == len(self.tokens):
            return ExtendLease(self.lease, self.planned, end)
        room = self.max_length - 1 - end
        slack = min(self.slack, room)
        return ExtendLease(self.lease, self.planned, end, slack, min(self.drafts, room - slack))

    def decode(self, step: int) -> Row:
        """Launch a row for the log's last token, in a page that the lease holds already."""
        start, end = self.planned, self.length
        self.planned, self.length, self.last_step = end, end + 1, step
        return Row(self.lease, start, end, ())

    def launch(self, row: Row, step: int) -> None:
        self.slack += row.drafts
        self.planned = row.end
        self.last_step = step
        if row.end == self.length:
            self.length += 1

    def report(self, row: Row, result: RowResult) -> Output:
        """Call it before `retire`. Only the log tells where a row ended that drafts may have moved on."""
        return Output(self.request, self.known if result.tokens else row.end, result)

    def retire(self, row: Row, tokens: tuple[int, ...]) -> None:
        self.slack -= row.drafts
        if not tokens:  # a chunk of the prompt, or a row past the end of the log
            self.prefilled = row.end if row.end < len(self.tokens) else self.prefilled
            return
        for token in tokens:
            self.add_token(token)
        if row.drafts:
            self.length += len(tokens) - 1
            self.planned += len(tokens) - 1

    def add_token(self, token: int) -> None:
        self.output.append(token)
        if token in self.stops:
            self.max_length = self.known

    def commit(self, page_size: int) -> Commit:
        """The whole pages that are computed, and that the pool has not been told of."""
        start, self.committed = self.committed, self.computed // page_size * page_size
        return Commit(self.lease, start, self._log(start, self.committed))

    def tail(self) -> tuple[int, ...]:
        """What is computed of the page after those."""
        return tuple(self._log(self.committed, self.computed))

    def _log(self, start: int, end: int) -> list[int]:
        if start >= (given := len(self.tokens)):
            return self.output[start - given : end - given]
        return [*self.tokens[start:end], *self.output[: max(0, end - given)]]
