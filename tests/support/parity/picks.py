"""Cases for the sampler, whose tokens must be the reference's own, and for scores."""

import random

import numpy as np

from ninelives.kernels.draw import NO_TOKEN, NON_FINITE, Ids, SamplingRow, noise_key
from ninelives.kernels.interface import Floats
from tests.support.parity.trial import Backend, Case, Trial, bound


def random_draw(rng: random.Random, vocab: int) -> SamplingRow:
    def some_ids(chance: float) -> Ids:
        return np.array(rng.sample(range(vocab), rng.randint(1, vocab) * (rng.random() < chance)), np.int64)

    biased, seen = some_ids(0.3), some_ids(0.5)
    return SamplingRow(
        key=noise_key(rng.getrandbits(64), rng.randrange(1000)),
        temperature=rng.choice([0, 1e-37, 0.3, 1, 1, 2, 1e300]),
        top_k=rng.choice([0, 0, 1, 5, 40, vocab - 1]),
        top_p=rng.choice([1, 1, 1e-30, rng.random(), rng.random()]),
        min_p=rng.choice([0, 0, 0, 1, rng.random()]),
        repetition=rng.choice([1, 0.5, 1.3, 1e-30, 1e30]),
        presence=rng.uniform(-2, 2),
        frequency=rng.uniform(-2, 2),
        allowed=some_ids(0.3),
        banned=some_ids(0.3),
        mask=rng.choice([None, np.frombuffer(rng.randbytes(4 * -(-vocab // 32)), np.int32)]),
        bias_ids=biased,
        bias=np.array([rng.uniform(-5, 5) for _ in biased]),
        seen_ids=seen,
        seen_counts=np.array([rng.randrange(3) for _ in seen], np.int64),
    )


def _compare(trial: Trial, logits: Floats, draws: list[SamplingRow]) -> list[int]:
    def pick(kernels: Backend) -> tuple[list[int], bytes]:
        held = kernels.upload(logits)
        return kernels.read(kernels.sample(held, draws))(), kernels.download(held).tobytes()

    (ours, kept), (expected, _) = trial.both(pick)
    trial.same("tokens", ours, expected)
    trial.same("whether the logits were kept", kept == logits.tobytes(), True)
    return list(ours)


def _sampling(trial: Trial, vocab: int, rows: int) -> None:
    rng, logits = random.Random(vocab), trial.noise(rows, vocab, spread=3)
    logits[::3] = logits[::3].round()  # ties
    logits[1, -1] = np.nan
    draws = [random_draw(rng, vocab) for _ in logits]
    draws[2].banned = np.arange(vocab)
    trial.same("faults", _compare(trial, logits, draws)[1:3], [NON_FINITE, NO_TOKEN])


def _common_draws(trial: Trial) -> None:
    """Each batch takes another path: no filter, a few largest logits, and a nucleus of several blocks."""
    logits = trial.noise(4, 9001, spread=0.5).round(1)
    for settings in ({"temperature": 0}, {}, {"top_k": 3, "top_p": 0.8}, {"top_p": 0.8}):
        _compare(
            trial, logits, [SamplingRow(key=noise_key(row, 0), **settings) for row in range(len(logits))]
        )


def _scores(trial: Trial, vocab: int) -> None:
    logits, tokens = trial.noise(8, vocab, spread=3), np.arange(8) * 701 % vocab
    logits[::3] = logits[::3].round()
    logits[1], logits[-1, 0], tokens[-2] = np.copysign(0, logits[1]), -np.inf, NO_TOKEN

    def compare(counts: Ids) -> None:
        both = trial.both(lambda k: k.score(k.upload(logits), k.ids(tokens), counts)())
        trial.same("ranks and ids", *([one and (one.rank, one.top_ids) for one in some] for some in both))
        logprobs = (
            [value for one in some if one for value in (one.logprob, *one.top_logprobs)] for some in both
        )
        trial.close("logprobs", *map(np.array, logprobs))

    compare(np.minimum(5 * np.arange(8), vocab))
    compare(np.zeros(8, np.int64))


CASES: dict[str, Case] = {
    **{
        f"sampling from {vocab}": bound(_sampling, vocab, rows)
        for vocab, rows in ((1, 6), (37, 90), (1100, 30))
    },
    "common draws": _common_draws,
    **{f"scores of {vocab}": bound(_scores, vocab) for vocab in (1, 21, 4200)},
}
