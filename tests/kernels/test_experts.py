"""Biased and grouped routing and gpt-oss's experts, on `cpu` and on the reference."""

import numpy as np
import pytest
import torch
from transformers import Glm4MoeConfig, GptOssConfig
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeTopkRouter
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts, GptOssTopKRouter

from ninelives.kernels.projections import Expert, ExpertBiases, Routing
from tests.kernels.comparing import assert_agree, noise
from tests.support.parity.trial import Trial
from tests.support.parity.weights import stored, weight


def weights_by_expert(kernels, routing, logits):
    """Each expert's output is its own column, by its bias alone, so the result shows the routing."""
    trial, (rows, count) = Trial(kernels, "float32"), logits.shape
    across, back = (stored(trial, np.zeros(shape, np.float32)) for shape in [(1, count), (count, 1)])
    biases = ExpertBiases(*np.zeros((2, count, 1), np.float32), np.eye(count, dtype=np.float32))
    experts = kernels.experts([Expert(across, across, back)] * count, routing, "silu", 0, biases)
    return experts(kernels.upload(noise(rows, count)), kernels.upload(logits), None)


@pytest.mark.parametrize(
    ("count", "top_k", "groups", "top_groups", "renormalise"),
    [(7, 3, 1, 1, True), (15, 4, 5, 2, False), (512, 10, 8, 3, True)],
)
@torch.no_grad()
def test_biased_routing_matches_transformers(backends, count, top_k, groups, top_groups, renormalise):
    config = Glm4MoeConfig(
        hidden_size=24,
        n_routed_experts=count,
        num_experts_per_tok=top_k,
        n_group=groups,
        topk_group=top_groups,
        norm_topk_prob=renormalise,
        routed_scaling_factor=2.5,
    )
    router, bias = Glm4MoeTopkRouter(config), noise(count) / 4
    router.weight.copy_(torch.from_numpy(noise(count, 24) / 4))
    router.e_score_correction_bias.copy_(torch.from_numpy(bias))
    logits, weights, chosen = router(torch.from_numpy(noise(30, 24, seed=1)))
    gains = np.full(count, 2.5, np.float32)
    routing = Routing(top_k, "sigmoid", renormalise, count, bias, gains, groups, top_groups)
    for kernels in backends:
        ours = kernels.download(weights_by_expert(kernels, routing, logits.numpy()))
        np.testing.assert_allclose(ours, torch.zeros(30, count).scatter(1, chosen, weights), rtol=1e-5)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("renormalise", [False, True])
@pytest.mark.parametrize(("is_biased", "groups"), [(False, 1), (True, 1), (True, 7)])
def test_routing_agrees_on_gains_ties_and_nan(backends, scoring, renormalise, is_biased, groups):
    logits, bias = 2 * noise(12, 21), (noise(21) > 0).astype(np.float32) / 8 if is_biased else None
    logits[0], logits[1, ::2] = 0, -np.inf
    routing = Routing(4, scoring, renormalise, 21, bias, noise(21, seed=1), groups, min(groups, 2))
    assert_agree(backends, lambda k: weights_by_expert(k, routing, logits))
    logits[[2, 3, 4], [18, 19, 20]] = np.nan
    for kernels in backends:
        is_finite = np.isfinite(kernels.download(weights_by_expert(kernels, routing, logits))).all(1)
        assert np.flatnonzero(~is_finite).tolist() == [2, 3, 4]


@torch.no_grad()
def test_gpt_oss_experts_match_transformers_whole_and_on_two_ranks(backends):
    config = GptOssConfig(hidden_size=24, intermediate_size=19, num_local_experts=5, num_experts_per_tok=2)
    config._experts_implementation = "eager"
    theirs, router, x = GptOssExperts(config), GptOssTopKRouter(config), noise(11, 24)
    for parameter in (*theirs.parameters(), *router.parameters()):  # large enough to reach both limits
        parameter.copy_(torch.from_numpy(noise(*parameter.shape, seed=1)))
    logits, weights, chosen = router(torch.from_numpy(x))
    expected = theirs(torch.from_numpy(x), chosen, weights).numpy()
    both, down, both_bias, down_bias = (
        getattr(theirs, name).detach().numpy()
        for name in ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")
    )
    for kernels in backends:
        trial = Trial(kernels, "float32")
        experts = [
            Expert(*(stored(trial, one.T.copy()) for one in (both[at, :, ::2], both[at, :, 1::2], down[at])))
            for at in range(5)
        ]
        for ranks in ([slice(0, 5)], [slice(0, 2), slice(2, 5)]):
            y = None
            for held in ranks:
                biases = ExpertBiases(both_bias[held, ::2], both_bias[held, 1::2], down_bias[held])
                mix = kernels.experts(
                    experts[held], Routing(2, "softmax", True), "swiglu_oai", held.start, biases
                )
                y = mix(kernels.upload(x), kernels.upload(logits.numpy()), y)
            trial.close("experts", kernels.download(y), expected)


@pytest.mark.parametrize("form", ["plain", "int8", "nvfp4", "mxfp4"])
def test_experts_with_biases_agree_and_give_a_token_the_same_bits_in_any_batch(backends, form):
    cpu, trial = backends[0], Trial(backends[0], "float32")
    shapes = [(96, 160), (96, 160), (160, 96)]
    experts = [Expert(*(weight(trial, form, *shape, 32) for shape in shapes)) for _ in range(6)]
    biases = ExpertBiases(*(trial.noise(6, rows) for rows, _ in shapes))
    routing = Routing(3, "sigmoid", True, 6, trial.noise(6), trial.noise(6), 3, 2)
    inputs = [trial.noise(40, 160, spread=4), trial.noise(40, 6), trial.noise(40, 160)]
    trial.agree(
        "experts", lambda k: k.experts(experts, routing, "swiglu_oai", 0, biases)(*map(k.upload, inputs))
    )
    mix = cpu.experts(experts, routing, "swiglu_oai", 0, biases)
    whole = cpu.download(mix(*map(cpu.upload, inputs)))
    for rows in (1, 2, 9):
        assert np.array_equal(cpu.download(mix(*(cpu.upload(one[-rows:]) for one in inputs))), whole[-rows:])
