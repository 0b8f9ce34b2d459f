"""Computes one step: drafts, the forward pass, then prompt scores and new tokens. It changes no log.

All of that is queued before anything is read, so a step waits for the device once. It waits once more if
the device drafts for a row whose penalties or grammar must see the drafts.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

from ninelives.gpu.worker.drafts.interface import Column, Drafter
from ninelives.gpu.worker.setup import LoadedModel
from ninelives.gpu.worker.work import RowState, as_ids, gather
from ninelives.kernels.draw import NO_TOKEN, NON_FINITE, SamplingRow
from ninelives.kernels.interface import Later, T
from ninelives.messages.steps import Fault, Score

_FAULTS: dict[int, Fault] = {NON_FINITE: "non-finite logits", NO_TOKEN: "no token to pick"}
_Item = TypeVar("_Item")
_Finish = Callable[[], None]  # waits for the device, and fills in the rows


class Stepper(Generic[T]):
    def __init__(self, loaded: LoadedModel[T], drafter: Drafter[T] | None, vocab_size: int) -> None:
        self._kernels = loaded.kernels
        self._model = loaded.model
        self._pools = loaded.pools
        self._drafter = drafter
        self._vocab_size = vocab_size
        self._logits_rows = max(1, loaded.logits_bytes // (4 * vocab_size))  # held at a time

    def initialise(self, sources: Mapping[int, int]) -> None:
        """Fill each slot from a snapshot, or with nothing for -1."""
        self._pools.states.initialise(sources)
        if self._drafter:
            self._drafter.initialise(sources)

    def compute(self, rows: Sequence[RowState]) -> None:
        self._pass(rows, self._drafter.propose(rows) if self._drafter else [])
        # A draft may be what failed, and a draft must change nothing. Its row has written no state yet.
        if failed := [row for row in rows if row.fault and row.drafts]:
            for row in failed:
                row.drafts, row.tokens, row.scores, row.fault, row.lease.may_draft = [], [], [], None, False
            self._pass(failed, [])

    def _pass(self, rows: Sequence[RowState], columns: Sequence[Column[T]]) -> None:
        """`columns` are drafts that are still on the device. The rows hold placeholders for them."""
        finishes = [self._read_drafts(index, column) for index, column in enumerate(columns)]
        if columns and any(row.lease.looks_back for row in columns[0].rows):
            while finishes:  # those draws need the drafts' values now
                finishes.pop()()
            columns = []
        batch = gather(rows, self._kernels)
        for index, column in enumerate(columns):
            places = as_ids(row.offset + row.end + index for row in column.rows)
            self._kernels.put(batch.tokens, places, column.tokens)
        hidden = self._model.stage(batch, self._pools)()
        finishes.append(self._check_finite(hidden, rows))
        wanted = [(row, at) for row in rows for at in row.lease.scored_positions(row.start, row.end)]
        finishes += [self._score_prompts(hidden, positions) for positions in self._slices(wanted)]
        finishes += [self._sample(hidden, picks) for picks in self._slices(_picks(rows))]
        for finish in finishes:
            finish()
        for row in rows:
            if row.lease.constraint and not row.fault:  # its fuel must run out where it would without drafts
                kept = row.lease.constraint.advance(row.tokens)
                del row.tokens[kept:], row.scores[kept:]
        if tentative := [row.span(row.computed) for row in rows if row.drafts and row.lease.slot >= 0]:
            self._pools.states.commit(tentative)
        if self._drafter:
            self._drafter.learn(rows, batch, hidden)

    def _read_drafts(self, index: int, column: Column[T]) -> _Finish:
        tokens = self._kernels.read(column.tokens)

        def finish() -> None:
            for row, token in zip(column.rows, tokens(), strict=True):
                row.drafts[index] = max(token, 0)  # as a lookup reads a sampler's fault

        return finish

    def _check_finite(self, hidden: T, rows: Sequence[RowState]) -> _Finish:
        flags = self._kernels.finite(hidden)

        def finish() -> None:
            if (finite := flags()).all():
                return
            for row in rows:
                if not finite[row.start + row.offset : row.end + row.offset + len(row.drafts)].all():
                    row.fault = "non-finite logits"

        return finish

    def _score_prompts(self, hidden: T, positions: Sequence[tuple[RowState, int]]) -> _Finish:
        logits = self._logits(hidden, [row.offset + position - 1 for row, position in positions])
        tokens = self._kernels.ids(as_ids(row.lease.tokens[position] for row, position in positions))
        scores = self._scores(logits, tokens, [row.lease.sampling.prompt_logprobs for row, _ in positions])

        def finish() -> None:
            for (row, _), score in zip(positions, scores(), strict=True):
                if score is None:
                    row.fault = "non-finite logits"
                else:
                    row.prompt_scores.append(score)

        return finish

    def _sample(self, hidden: T, picks: Sequence[tuple[RowState, int, SamplingRow]]) -> _Finish:
        kernels = self._kernels
        logits = self._logits(hidden, [row.offset + row.end - 1 + ahead for row, ahead, _ in picks])
        sampled = kernels.sample(logits, [draw for _, _, draw in picks])
        tokens, counts = kernels.read(sampled), [row.lease.sampling.logprobs for row, _, _ in picks]
        asked = [index for index, count in enumerate(counts) if count is not None]
        if 0 < len(asked) < len(picks):
            logits, sampled = (kernels.take(both, as_ids(asked)) for both in (logits, sampled))
        scores = self._scores(logits, sampled, [counts[index] for index in asked]) if asked else None

        def finish() -> None:
            by_pick = dict(zip(asked, scores(), strict=True)) if scores else {}
            for index, ((row, ahead, _), token) in enumerate(zip(picks, tokens(), strict=True)):
                if not row.fault and _follows_accepted(row, ahead):
                    row.fault = _FAULTS.get(token)
                    row.tokens.append(token)
                    if score := by_pick.get(index):
                        row.scores.append(score)

        return finish

    def _logits(self, hidden: T, rows: list[int]) -> T:
        return self._model.logits(self._kernels.take(hidden, as_ids(rows)))

    def _scores(self, logits: T, tokens: T, counts: list[int | None]) -> Later[list[Score | None]]:
        return self._kernels.score(
            logits, tokens, as_ids(min(count or 0, self._vocab_size) for count in counts)
        )

    def _slices(self, items: Sequence[_Item]) -> Iterator[Sequence[_Item]]:
        """Few enough at a time that their logits fit the memory that is set aside for them."""
        size = self._logits_rows
        return (items[first : first + size] for first in range(0, len(items), size))


def _picks(rows: Sequence[RowState]) -> list[tuple[RowState, int, SamplingRow]]:
    """Each token to sample, with the number of drafts before it."""
    picks: list[tuple[RowState, int, SamplingRow]] = []
    for row in rows:
        if row.end == len(row.lease.tokens):
            draws = row.lease.draws(row.drafts)
            picks += ((row, ahead, draw) for ahead, draw in enumerate(draws))
            if not draws:
                row.fault = "grammar failed"
    return picks


def _follows_accepted(row: RowState, ahead: int) -> bool:
    """A draft is accepted only if it is the token that the model itself picked, and not the log's last."""
    if not ahead:
        return True
    draft = row.drafts[ahead - 1]
    return row.tokens[ahead - 1 :] == [draft] and draft not in row.lease.sampling.stop_token_ids
