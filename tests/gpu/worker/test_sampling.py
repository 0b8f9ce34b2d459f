"""The sampler, from a request's settings to its tokens, against transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers

from ninelives.gpu.worker.lease import Lease
from ninelives.kernels import open_kernels
from ninelives.kernels.buffers import BatchBuffers, BatchLimits, row_table, shape_of
from ninelives.messages.steps import Opening, Sampling
from tests.gpu.worker.driving import BACKENDS, Host, Request, oracle_logprobs, random_tokens
from tests.support.tiny import write_tiny

LOGITS = 1.5 * np.random.default_rng(0).standard_normal(41, np.float32)
RANKED = np.argsort(-LOGITS).tolist()
PROMPT = (RANKED[0], RANKED[5], RANKED[-1], RANKED[0])


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model"))


def pick(backend, openings):
    """Each lease's row is its last token."""
    kernels, count = open_kernels(backend), len(openings)
    length = max(len(opening.tokens) for opening in openings)
    limits = BatchLimits(seats=count, tokens=count, length=length, page_size=length, vocab_size=len(LOGITS))
    buffers, ends = BatchBuffers(kernels, limits), [len(opening.tokens) for opening in openings]
    buffers.open([Lease(opening).take_seat(seat, ends[seat] - 1) for seat, opening in enumerate(openings)])
    table = row_table([(seat, 1, 0, end - 1, end, -1, 1, -1) for seat, end in enumerate(ends)])
    batch = buffers.fill(shape_of(table), table)
    kernels.prepare(batch)
    kernels.sample(kernels.upload(np.tile(LOGITS, (count, 1))), batch)
    return kernels.fetch(batch.outputs.sampled).wait()[0].tolist()


def seeded(count, output=(), **settings):
    log = (*PROMPT, *output)
    return [Opening(0, log, len(PROMPT), Sampling(seed=seed, **settings), 0) for seed in range(count)]


def assert_frequencies(tokens, logits):
    expected = len(tokens) * logits.double().softmax(0).numpy()
    counts = np.bincount(tokens, minlength=len(LOGITS))
    assert not counts[expected == 0].any()
    assert counts[expected > 15].all()
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + 1).all()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 7},
        {"top_p": 0.7},
        {"min_p": 0.15},
        {"temperature": 2.0, "min_p": 0.4, "top_p": 0.6},
        {"temperature": 2.0, "top_k": 12, "top_p": 0.8},
        {"temperature": 1.5, "top_k": 30, "top_p": 0.8, "min_p": 0.2, "repetition_penalty": 1.7},
    ],
    ids=str,
)
def test_frequencies_match_transformers(backend, settings):
    processors = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,  # where vLLM applies it
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
    }
    logits = torch.tensor(LOGITS[None])
    for name, processor in processors.items():
        if name in settings:
            logits = processor(settings[name])(torch.tensor([PROMPT]), logits)
    assert_frequencies(pick(backend, seeded(3000, **settings)), logits[0])


def test_one_seed_draws_afresh_at_each_position(backend):
    leases = [Opening(0, (0,) * length, 1, Sampling(seed=5), 0) for length in range(1, 2001)]
    assert_frequencies(pick(backend, leases), torch.tensor(LOGITS))


def test_bias_comes_before_the_penalties_and_only_repetition_counts_the_prompt(backend):
    once, twice, logits = RANKED[1], RANKED[2], torch.tensor(LOGITS)
    logits[twice] += 4
    for token in {*PROMPT, once, twice}:
        logits[token] *= 1 / 1.5 if logits[token] > 0 else 1.5
    logits[once] -= 0.7 - 1.0
    logits[twice] -= 2 * 0.7 - 1.0
    penalties = {"repetition_penalty": 1.5, "frequency_penalty": 0.7, "presence_penalty": -1.0}
    leases = seeded(3000, (twice, once, twice), logit_bias=((twice, 4.0),), **penalties)
    assert_frequencies(pick(backend, leases), logits)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 0.0}, RANKED[:1]),
        ({"temperature": 5e-324}, RANKED[:1]),
        ({"temperature": 2e-38}, RANKED[:1]),
        ({"top_p": 5e-324}, RANKED[:1]),
        ({"top_p": 2e-38}, RANKED[:1]),
        ({"min_p": 1.0}, RANKED[:1]),
        ({"temperature": 1.7e308, "min_p": 5e-324}, RANKED),
        ({"temperature": 1.7e308, "top_k": 3}, RANKED[:3]),
        ({"repetition_penalty": 1e-300}, RANKED[:1]),
        ({"repetition_penalty": 1e300, "temperature": 0.0}, RANKED[1:2]),
        ({"repetition_penalty": 1e300, "allowed_token_ids": (RANKED[-1],)}, RANKED[-1:]),
        ({"logit_bias": ((3, 1e300), (4, -1e300)), "repetition_penalty": 1e-300}, [3]),
        ({"logit_bias": ((3, 100.0),), "allowed_token_ids": (4, 4)}, [4]),
    ],
    ids=str,
)
def test_extreme_settings_still_pick(backend, settings, expected):
    assert set(pick(backend, seeded(400, **settings))) == set(expected)


def test_a_stop_token_waits_for_min_tokens(backend, folder):
    request = Request([20, 21], Sampling(logit_bias=((7, 100.0),), stop_token_ids=(7,), min_tokens=3))
    Host(folder, backend).generate([request], 4)
    assert [token == 7 for token in request.output] == [False, False, False, True]


def test_logprobs_are_raw_and_repeat_exactly_in_the_top_list(backend, folder):
    sampling = Sampling(temperature=0.5, top_k=3, frequency_penalty=0.1, logit_bias=((9, 1.0),), logprobs=20)
    request, silent = Request(random_tokens(5), sampling), Request([30], Sampling())
    Host(folder, backend).generate([silent, request], 12)
    (expected,) = oracle_logprobs(folder, [request.tokens])
    assert not silent.scores
    assert list(request.scores) == list(range(5, 17))
    for position, score in request.scores.items():
        token = request.tokens[position]
        assert score.logprob == pytest.approx(float(expected[position - 1, token]), abs=1e-3)
        assert (score.top_ids[score.rank - 1], score.top_logprobs[score.rank - 1]) == (token, score.logprob)
