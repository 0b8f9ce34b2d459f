"""The router's kernel against the reference, under Triton's interpreter."""

import numpy as np
import pytest
import torch

from ninelives.kernels.projections import Routing
from ninelives.kernels.reference.projections import route
from ninelives.kernels.triton.routing import Router
from tests.kernels.triton.interpreted import open_trial


def choose(routing, logits, held):
    trial = open_trial()
    with trial.poisoned():
        chosen = Router(trial.kernels.context, routing).choose(torch.tensor(logits), held)
    return [one.view(len(logits), -1).numpy() for one in chosen]


def compare(interpret, routing, logits, held):
    topk_ids, weights = interpret(choose, routing, logits, held)
    expected_ids, expected = (one.numpy() for one in route(torch.tensor(logits), routing))
    np.testing.assert_array_equal(
        topk_ids, np.where(np.isin(expected_ids, held), expected_ids - held.start, -1)
    )
    np.testing.assert_allclose(weights, expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("count", "groups", "top_groups", "top_k", "scoring", "held"),
    [
        (160, 1, 1, 8, "sigmoid", range(160)),
        (512, 8, 4, 10, "sigmoid", range(192, 384)),
        (15, 3, 2, 3, "sigmoid", range(15)),
        (12, 6, 1, 3, "softmax", range(4, 12)),  # the best group is too small for the choice
    ],
)
def test_a_bias_and_groups_choose_and_gains_weight(
    interpret, count, groups, top_groups, top_k, scoring, held
):
    rng = np.random.default_rng(0)
    bias, gains, *logits = rng.standard_normal((7, count), np.float32)
    routing = Routing(top_k, scoring, groups != 3, count, bias / 8 - 1, gains, groups, top_groups)
    compare(interpret, routing, np.array(logits), held)


def test_the_lower_number_wins_a_tie_of_experts_or_of_groups(interpret):
    logits = np.array([[0] * 9, [1, 0, 0, 0, 2, 2, 2, 0, 2], [3, -9, -9, 1, 1, 1, 0, 1, 1]], np.float32)
    routing = Routing(2, "sigmoid", True, 9, np.zeros(9, np.float32), None, 3, 1)
    compare(interpret, routing, logits, range(9))


def test_a_nan_in_a_group_that_loses_still_reaches_the_weights(interpret):
    logits = np.array([[0, np.nan, 0, 5, 5, 5]], np.float32)
    routing = Routing(2, "sigmoid", False, 6, np.zeros(6, np.float32), None, 2, 1)
    (topk_ids,), weights = interpret(choose, routing, logits, range(6))
    assert np.isnan(weights).all() and len(set(topk_ids) & set(range(6))) == 2
