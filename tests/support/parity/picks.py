"""Cases for the sampler, whose tokens must be the reference's own, and for scores."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ninelives.kernels.batch import Scores
from ninelives.kernels.draw import DROPPED, NO_TOKEN, NON_FINITE, Mask, SamplingRow
from ninelives.kernels.interface import Floats
from ninelives.selfcheck.batches import Span
from tests.support.parity.trial import Backend, Case, Trial, bound, ints, open_batches

_DRAFTS = 2


def _random_span(rng: random.Random, vocab: int, drafts: int) -> Span:
    def some_ids(chance: float) -> list[int]:
        return rng.sample(range(vocab), rng.randint(1, vocab) * (rng.random() < chance))

    prompt = some_ids(0.5) or [0]
    log = prompt + [token for token in some_ids(0.5) for _ in range(rng.randrange(3))]
    is_penalised = rng.random() < 0.8
    sampling = SamplingRow(
        seed=rng.getrandbits(64),
        temperature=rng.choice([0, 1e-37, 0.3, 1, 1, 2, 1e300]),
        top_k=rng.choice([0, 0, 1, 5, 40, vocab - 1]),
        top_p=rng.choice([1, 1, 1e-30, rng.random(), rng.random()]),
        min_p=rng.choice([0, 0, 0, 1, rng.random()]),
        repetition=rng.choice([1, 0.5, 1.3, 1e-30, 1e30]) if is_penalised else 1,
        presence=rng.uniform(-2, 2) * is_penalised,
        frequency=rng.uniform(-2, 2) * is_penalised,
        allowed=some_ids(0.3),
        bias={token: rng.uniform(-5, 5) for token in some_ids(0.3)},
        stops=some_ids(0.4),
        min_length=len(log) + rng.randrange(2 + drafts),  # it may end among the drafts
    )
    tokens = log + rng.choices(range(vocab), k=drafts)
    return Span(
        len(log) - 1, len(tokens), drafts=drafts, tokens=tokens, prompt_length=len(prompt), sampling=sampling
    )


def _compare(trial: Trial, logits: Floats, spans: Sequence[Span], masks: Mapping[int, Mask]) -> list[int]:
    """The picks are sampled in two slices, as a step's are if their logits would take too much memory."""
    (picks, vocab), length = logits.shape, max(span.end for span in spans)

    def pick(kernels: Backend) -> tuple[list[int], bytes]:
        sizes = {"seats": len(spans), "tokens": picks, "length": length, "vocab_size": vocab}
        batches = open_batches(kernels, drafts=_DRAFTS, **sizes)
        batch = batches.make(spans)
        batches.buffers.set_masks(batch, dict(masks))
        slices = {0: kernels.upload(logits[:3]), 3: kernels.upload(logits[3:])}
        for first, held in slices.items():
            kernels.sample(held, batch, first)
        kept = b"".join(kernels.download(held).tobytes() for held in slices.values())
        return kernels.fetch(batch.outputs.sampled).wait()[0].tolist(), kept

    (ours, kept), (expected, _) = trial.both(pick)
    trial.same("tokens", ours, expected)
    trial.same("whether the logits were kept", kept == logits.tobytes(), True)
    return list(ours)


def sampling(trial: Trial, vocab: int, picks: int) -> None:
    rng, logits = random.Random(vocab), trial.noise(picks, vocab, spread=3)
    logits[::3] = logits[::3].round()  # ties
    logits[1, -1] = np.nan
    spans = [_random_span(rng, vocab, 0) for _ in range(2)]
    spans.append(Span(0, 1, sampling=SamplingRow(stops=range(vocab), min_length=2)))
    while left := picks - sum(1 + span.drafts for span in spans):
        spans.append(_random_span(rng, vocab, min(rng.choice([0, 0, 1, _DRAFTS]), left - 1)))
    words = -(-vocab // 32)
    masks = {
        at: np.frombuffer(rng.randbytes(4 * words), np.int32) for at in range(picks) if rng.random() < 0.5
    }
    trial.same("faults", _compare(trial, logits, spans, masks)[1:3], [NON_FINITE, NO_TOKEN])


def _common_draws(trial: Trial) -> None:
    """Each batch takes another path: no filter, a few largest logits, and a nucleus of several blocks."""
    logits = trial.noise(4, 9001, spread=0.5).round(1)
    for settings in ({"temperature": 0}, {}, {"top_k": 3, "top_p": 0.8}, {"top_p": 0.8}):
        spans = [Span(0, 1, sampling=SamplingRow(seed=row, **settings)) for row in range(len(logits))]
        _compare(trial, logits, spans, {})


def _processed(trial: Trial, vocab: int) -> None:
    rng, logits = random.Random(vocab), trial.noise(24, vocab, spread=3)
    spans = [_random_span(rng, vocab, 0) for _ in logits]
    sizes = {"seats": len(spans), "tokens": len(spans), "length": max(span.end for span in spans)}

    def process(kernels: Backend) -> tuple[list[int], Floats]:
        batch = open_batches(kernels, vocab_size=vocab, **sizes).make(spans)
        processed = kernels.download(kernels.sample_processed(kernels.upload(logits), batch))
        tokens = kernels.fetch(batch.outputs.sampled).wait()[0]
        return tokens.tolist(), processed[tokens >= 0]

    (our_tokens, ours), (tokens, expected) = trial.both(process)
    trial.same("tokens", our_tokens, tokens)
    trial.same("the dropped tokens", (ours == DROPPED).tolist(), (expected == DROPPED).tolist())
    trial.close("processed logits", np.arcsinh(ours), np.arcsinh(expected))  # they span all of fp32


def _scored_logits(trial: Trial) -> None:
    logits, kernels = trial.noise(2, 4200, spread=3), trial.kernels
    logits[1, 5:] = DROPPED
    held = Scores(kernels.zeros((2, 8), np.int32), kernels.zeros((2, 8), np.float32))
    uploaded = kernels.upload(logits)
    kernels.score_logits(uploaded, ints(kernels, [3, 3]), ints(kernels, [7, 7]), held)
    values = kernels.download(uploaded)
    expected = np.concatenate([values[:, 3:4], -np.sort(-values)[:, :7]], axis=1)
    trial.same("logits", kernels.fetch(held.logprobs).wait()[0].tolist(), expected.tolist())


def scores(kernels: Backend, logits: Floats, tokens: Sequence[int], counts: Sequence[int]) -> list[Any]:
    """Return each row's rank and ids, and its logprobs, as far as they are defined."""
    shape = (len(logits), 1 + max(counts))
    held = Scores(kernels.zeros(shape, np.int32), kernels.zeros(shape, np.float32))
    kernels.fill(held.ids, -7)
    kernels.score(kernels.upload(logits), ints(kernels, tokens), ints(kernels, counts), held)
    ids, logprobs = kernels.fetch(*held).wait()
    widths = [1 + count if row[0] > 0 else 0 for row, count in zip(ids, counts, strict=True)]
    return [
        [row[: max(width, 1)].tolist() for row, width in zip(ids, widths, strict=True)],
        np.concatenate([row[:width] for row, width in zip(logprobs, widths, strict=True)]),
    ]


def _scores(trial: Trial, vocab: int) -> None:
    logits, tokens = trial.noise(9, vocab, spread=3), (np.arange(9) * 701 % vocab).tolist()
    logits[::3] = logits[::3].round()
    logits[1], logits[6, 0], tokens[7] = np.copysign(0, logits[1]), -np.inf, NO_TOKEN

    def compare(counts: list[int]) -> None:
        ours, expected = trial.both(lambda k: scores(k, logits, tokens, [*counts, -1]))
        trial.same("ranks and ids", ours[0], expected[0])
        trial.same("the rows with no score", ours[0][6:], [[0], [0], [-7]])
        trial.close("logprobs", ours[1], expected[1])

    compare([min(6 * row, vocab) for row in range(8)])
    compare([0] * 8)


CASES: dict[str, Case] = {
    **{
        f"sampling from {vocab}": bound(sampling, vocab, picks)
        for vocab, picks in ((1, 6), (37, 90), (1100, 30))
    },
    "common draws": _common_draws,
    "processed logits": bound(_processed, 1100),
    "scored logits": _scored_logits,
    **{f"scores of {vocab}": bound(_scores, vocab) for vocab in (1, 21, 4200)},
}
