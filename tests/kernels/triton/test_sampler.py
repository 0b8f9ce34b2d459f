"""The sampler finds in fp32 the few tokens that it must score in fp64, and so picks what `draw` does."""

from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder

from ninelives.kernels import draw
from ninelives.kernels.triton import picking
from ninelives.kernels.triton.language import kernel
from ninelives.selfcheck.batches import Span
from tests.kernels.triton.interpreted import open_trial
from tests.support.parity.trial import open_batches

VOCAB = 12 * 1024


def worst_rough_noise():
    @kernel()
    def run(bits, out):
        each = tl.arange(0, 4096)
        tl.store(out + each, picking._rough_noise(tl.load(bits + each).to(tl.uint64)))

    ends = np.geomspace(1, 2**52, 2048).astype(np.int64) - 1
    bits, rough = np.concatenate([ends, 2**52 - 1 - ends]), torch.empty(4096)
    with np.errstate(all="ignore"):
        run[1,](torch.from_numpy(bits), rough)
    return abs(rough.numpy() + np.log(-np.log((bits + 0.5) * 2.0**-52))).max(), picking._MARGIN.value


def test_the_rough_noise_is_well_within_the_margin_out_to_both_ends(interpret):
    worst, margin = interpret(worst_rough_noise)
    assert worst < margin / 100


def pick(trial, logits, settings):
    def run(kernels):
        batch = open_batches(kernels, vocab_size=VOCAB).make(
            [Span(11, 12, tokens=range(0, VOCAB, 1024), prompt_length=3, sampling=settings)]
        )
        kernels.sample(kernels.upload(logits[None]), batch)
        return int(kernels.fetch(batch.outputs.sampled).wait()[0][0])

    return trial.both(run)


def pick_among_near_ties():
    """Every token's logit cancels its noise, so fp32 cannot tell which is ahead."""
    trial, picks = open_trial(), []
    for seed in range(4):
        uniforms = draw.uniforms(draw.noise_key(draw.seed_key(seed), 12), np.arange(VOCAB))
        picks.append(pick(trial, np.log(-np.log(uniforms)).astype(np.float32), draw.SamplingRow(seed=seed)))
    return picks


def test_near_ties_fall_as_in_fp64(interpret):
    ours, expected = zip(*interpret(pick_among_near_ties), strict=True)
    assert ours == expected


def count_fp64_divisions():
    """Each token that is scored or penalised in fp64 takes one. The log has a token in every block."""
    trial, divide, counts = open_trial(), InterpreterBuilder.create_fdiv, []

    def counting(self, left, right):
        counts.append(left.data.size * (left.data.dtype == np.float64))
        return divide(self, left, right)

    with mock.patch.object(InterpreterBuilder, "create_fdiv", counting):
        ours, expected = pick(trial, trial.noise(VOCAB), draw.SamplingRow(repetition=1.3, min_p=1e-4))
    assert ours == expected
    return sum(counts)


def test_fp64_is_not_spent_on_the_whole_vocabulary(interpret):
    assert 1024 <= interpret(count_fp64_divisions) < VOCAB / 4
