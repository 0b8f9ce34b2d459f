"""Cases for the kernels around the forward pass, over random steps. Every array must be the reference's."""

import random
from collections.abc import Callable, Sequence

import numpy as np

from ninelives.kernels.batch import Array, ForwardBatch
from ninelives.kernels.buffers import BatchRow, NewLease, Save, row_table, shape_of
from ninelives.kernels.draw import NO_TOKEN, NON_FINITE, SamplingRow
from ninelives.selfcheck.batches import Span, graph_shape
from tests.support.parity.trial import Backend, Case, Trial, bound, open_batches

_SEATS, _VOCAB = 6, 3  # so few tokens that drafts are often right, and logs repeat themselves


class _Steps:
    """The same leases on both backends. The plans are made from what the reference holds."""

    def __init__(self, trial: Trial, drafts: int, longest_prompt: int, is_padded: bool, seed: int) -> None:
        sizes = {"seats": _SEATS, "tokens": _SEATS * (longest_prompt + drafts), "length": longest_prompt + 99}
        self.trial, self.rng = trial, random.Random(seed)
        self.drafts, self.longest_prompt, self.is_padded = drafts, longest_prompt, is_padded
        self.buffers = {
            k: open_batches(k, vocab_size=_VOCAB, drafts=drafts, has_saves=drafts != 1, **sizes).buffers
            for k in trial.backends
        }
        self.batch: dict[Backend, ForwardBatch] = {}

    def open(self, seats: Sequence[int]) -> None:
        rng, leases = self.rng, []
        for seat in seats:
            log = rng.choices(range(_VOCAB), k=rng.randint(self.longest_prompt // 2 + 1, self.longest_prompt))
            sampling = SamplingRow(presence=rng.choice([0, 1]))
            leases.append(
                NewLease(seat, log, rng.randint(1, len(log)), rng.randrange(len(log)) // 2, sampling)
            )
        self.trial.both(lambda k: self.buffers[k].open(leases))

    def fill(self) -> None:
        rng, leases = self.rng, self.buffers[self.trial.reference].leases
        rows: list[BatchRow] = []
        saves: list[Save] = []
        for seat in rng.sample(range(_SEATS), rng.randint(2, _SEATS - 1)):
            start = int(leases.computed[seat])
            pending = int(leases.lengths[seat]) - start
            count = rng.choice([pending, pending, rng.randint(1, pending)])
            drafts = rng.randint(0, self.drafts) * (pending == 1)
            slack = rng.randint(0, self.drafts) * (pending == 1)
            planned = start - rng.randint(0, min(slack, start))
            reach = planned + count + slack + drafts
            if pending == 1 and rng.random() < 0.2:  # its pages end among its drafts, or before its token
                reach = start + rng.randint(0, drafts)
            if self.buffers[self.trial.reference].limits.has_saves and reach > planned:
                saves.append((len(rows), rng.randint(planned + 1, reach), rng.randrange(99)))
            rows.append((seat, count + drafts, drafts, planned, reach, -1, (count == pending) + drafts, -1))
        table = row_table(rows)
        shape = shape_of(table)
        if self.is_padded and shape.is_decode:
            shape = graph_shape(_SEATS, self.drafts)
        self.batch = {k: buffers.fill(shape, table, saves) for k, buffers in self.buffers.items()}

    def run(self, kernel: str, *arguments: int, is_draft: bool = False) -> None:
        def compute(kernels: Backend) -> dict[str, list[int]]:
            batch = self.batch[kernels].draft if is_draft else self.batch[kernels]
            getattr(kernels, kernel)(batch, *arguments)
            arrays = _written(kernel, batch) | batch.leases._asdict()
            values = dict(zip(arrays, kernels.fetch(*arrays.values()).wait(), strict=True))
            if kernel == "prepare":
                values["pick_positions"] = values["pick_positions"][values["pick_seats"] >= 0]
            if kernel == "match_ngrams":
                values["guesses"] = values["guesses"][values["num_sampled"].repeat(self.drafts) > 0]
            return {name: array.tolist() for name, array in values.items()}

        ours, expected = self.trial.both(compute)
        for name in expected:
            self.trial.same(f"{name} after {kernel}", ours[name], expected[name])

    def pick(self, choose: Callable[[int], int]) -> None:
        """Stand in for the sampler. `choose` is given the token that the log holds at a pick's position."""
        batch = self.batch[self.trial.reference]
        places = zip(batch.pick_seats, batch.pick_positions, strict=True)
        tokens = [choose(batch.leases.tokens[seat, at]) if seat >= 0 else NO_TOKEN for seat, at in places]
        self.trial.both(lambda k: k.write(self.batch[k].outputs.sampled, np.array(tokens, np.int32)))


def _written(kernel: str, batch: ForwardBatch) -> dict[str, Array]:
    outputs, (_, tokens, picks, *_) = batch.outputs, batch.shape
    shared = {"faults": outputs.faults, "save_slots": batch.save_slots[:tokens]}
    return {
        "prepare": {
            "starts": outputs.starts,
            "counts": batch.counts,
            "the batch's tokens": batch.tokens,
            "positions": batch.positions,
            "pick_seats": batch.pick_seats[:picks],
            "pick_positions": batch.pick_positions[:picks],
            **shared,
        },
        "append_drafts": {},
        "accept": {"num_sampled": outputs.num_sampled, "last_tokens": batch.last_tokens, **shared},
        "match_ngrams": {name: getattr(outputs, name) for name in ("matches", "guesses", "num_sampled")},
    }[kernel]


def steps(trial: Trial, drafts: int, longest_prompt: int, count: int, is_padded: bool, seed: int = 0) -> None:
    run = _Steps(trial, drafts, longest_prompt, is_padded, seed)
    rng, odd = run.rng, [*range(_VOCAB), *range(_VOCAB), NON_FINITE, NO_TOKEN]
    run.open(range(_SEATS))
    for number in range(count):
        if number % 5 == 4:
            run.open([rng.randrange(_SEATS)])
        run.fill()
        for ahead in range(run.batch[trial.reference].shape.drafts * (number % 2)):
            run.run("prepare", ahead, is_draft=True)
            run.pick(lambda held: rng.choice(odd))
            run.run("append_drafts", is_draft=True)
        run.run("prepare")
        run.pick(lambda held: held if rng.random() < 0.7 else rng.choice(odd))
        run.run("accept")
        if drafts:
            run.run("match_ngrams", shortest := rng.randint(1, 3), shortest + rng.choice([0, 2, 9]))


def ngrams(kernels: Backend, logs: Sequence[list[int]], shortest: int, longest: int, drafts: int) -> list:
    """Sample the last token of each log. Return each one's length of match, guesses, and log with drafts."""
    length = max(map(len, logs))
    batch = open_batches(kernels, seats=len(logs), length=length, drafts=drafts).make(
        [Span(len(log) - 2, len(log) - 1, tokens=log[:-1]) for log in logs]
    )
    kernels.write(batch.outputs.sampled, np.array([log[-1] for log in logs], np.int32))
    kernels.accept(batch)
    kernels.match_ngrams(batch, shortest, longest)
    matches, guesses, held = kernels.fetch(
        batch.outputs.matches, batch.outputs.guesses, batch.leases.tokens
    ).wait()
    rows = zip(logs, matches, guesses.reshape(-1, drafts), held[::-1], strict=True)
    return [(int(size), own.tolist(), seat[: len(log) + drafts].tolist()) for log, size, own, seat in rows]


def _far_ngrams(trial: Trial) -> None:
    """The matches lie at the log's start, on both sides of a block's edge and across it, and nowhere."""
    plain = list(range(10, 2100))
    logs = [[*plain[:at], 1, 2, 3, *plain[at:], 1, 2, 3] for at in (0, 1020, 1021, 1022, 1024, 2090)]
    logs += [[1, 2, 3, *plain, 2, 3, 9, 1, 2, 3], plain, [5, 5]]
    trial.same("matches", *trial.both(lambda k: ngrams(k, logs, 2, 4, 5)))


CASES: dict[str, Case] = {
    "steps without drafts": bound(steps, 0, 4, 6, False),
    "steps with one draft": bound(steps, 1, 2, 10, False),
    "steps with three drafts": bound(steps, 3, 5, 16, False),
    "padded steps": bound(steps, 4, 1, 12, True),
    "steps of several blocks": bound(steps, 2, 900, 2, False),
    "far n-grams": _far_ngrams,
}
