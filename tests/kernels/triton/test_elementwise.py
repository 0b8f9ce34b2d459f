"""Activations, scales and soft caps, and the chains of deferred launches that families make of them."""

import numpy as np
import pytest

from ninelives.selfcheck.batches import Span
from tests.kernels.triton.interpreted import open_trial
from tests.kernels.triton.test_attention_options import Pools
from tests.support.parity.weights import weight

pytestmark = pytest.mark.slow


def single_operations(trial):
    x, wide = trial.noise(2, 1030, spread=6), trial.noise(2, 1100, spread=6)
    for name in ("silu", "gelu_tanh", "swiglu_oai"):
        trial.agree(
            name,
            lambda k, name=name: k.activate(
                k.upload(x), k.columns(k.upload(wide), np.arange(70, 1100)), name
            ),
        )
    trial.agree("scale", lambda k: k.scale(k.upload(x), 2))
    trial.agree("scale and add", lambda k: k.scale(k.upload(x), -0.3, k.upload(wide[:, :1030])))
    x[0, :2] = np.inf, -np.inf
    trial.agree("soft cap", lambda k: k.soft_cap(k.upload(x), 3))
    trial.agree("a cap far above the values", lambda k: k.soft_cap(k.upload(wide), 1e5))


def one_sum_with_many_readers(trial):
    """Each result is read in the opposite order to the calls."""
    x, residual, gains = trial.noise(3, 40), trial.noise(3, 37), trial.noise(2, 37)
    one = weight(trial, "plain", 37, 40)

    def chain(k):
        total = k.linear([one], [])(k.upload(x), k.upload(residual))
        first, second = (k.rms_norm(own, 0.01)(total) for own in gains)
        third = k.scale(k.rms_norm(gains[0], 0.01)(total), 1, add=first)
        fourth = k.scale(k.scale(k.rms_norm(gains[1], 0.01)(total), 0.5), 3, add=total)
        return k.join(k.join(fourth, third), k.join(second, k.join(first, total)))

    trial.agree("norms of one sum", chain)


def rearranged_heads(trial):
    """v is a copy of k's columns, all three are normed, and two ropes turn q and k, and then q alone."""
    pools, dim = Pools(trial, 2, 1, 512, length=5), 512
    projected, gains = trial.noise(3, 3 * dim), trial.noise(4, dim)
    columns = np.concatenate([trial.rng.permutation(3 * dim), np.arange(2 * dim, 3 * dim)])
    tables = [np.hstack([np.cos(one), np.sin(one)]) for one in (trial.noise(3, 256), trial.noise(3, 64))]

    def chain(k):
        batch = pools.plan(k, [Span(0, 3, pools.pages[0])])
        qkv = k.head_norm(gains, 0.01)(k.columns(k.upload(projected), columns))
        for table, heads in zip(tables, (3, 2), strict=True):
            qkv = k.rope(qkv, batch.positions, k.send(table), heads, dim)
        return pools.of[k].attend(batch, 0, qkv, pools.options[k])

    trial.agree("attention over rearranged heads", chain)


def run(case):
    case(open_trial())


@pytest.mark.parametrize("case", [single_operations, one_sum_with_many_readers, rearranged_heads])
def test_it_matches_the_reference(interpret, case):
    interpret(run, case)
