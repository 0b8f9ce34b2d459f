"""Checks any backend's activations and routing against transformers' own modules."""

import numpy as np
import torch
from transformers import Glm4MoeConfig, Qwen3MoeConfig
from transformers.activations import ACT2FN
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeTopkRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts, Qwen3MoeTopKRouter

from ninelives.kernels.projections import Expert, Routing
from tests.support.parity.weights import stored

ACTIVATIONS = {"silu": "silu", "gelu_tanh": "gelu_pytorch_tanh"}
ROUTINGS = [Routing(3, scoring, scaled) for scoring in ("softmax", "sigmoid") for scaled in (False, True)]
COUNT, HIDDEN, INTERMEDIATE = 5, 24, 19


def check_activation(trial, activation):
    """The tolerance is a hundredth of the distance between tanh GELU and the exact one."""
    extremes = [-1e30, -1e13, -100, -87, -20, -1e-30, 0, 20, 100, 1e13, 1e30]
    gates = np.array([*extremes, *np.linspace(-8, 8, 50)], np.float32)
    expected = 2 * ACT2FN[ACTIVATIONS[activation]](torch.from_numpy(gates))
    kernels, x = trial.kernels, np.stack([gates, np.full_like(gates, 2)], 1)
    for dtype in ("float32", "bfloat16"):  # on a GPU, only the second is fused into the matmul
        weights = [stored(trial, np.array([row], np.float32), dtype) for row in ([1, 0], [0, 1])]
        ours = kernels.download(kernels.glu(weights, [], activation)(kernels.upload(x)))
        np.testing.assert_allclose(ours[:, 0], expected, rtol=2e-6, atol=2e-6, equal_nan=False)


@torch.no_grad()
def check_routing(trial, routing, activation):
    sizes = {
        "hidden_size": HIDDEN,
        "num_experts_per_tok": routing.top_k,
        "norm_topk_prob": routing.renormalise,
    }
    config = Qwen3MoeConfig(
        num_experts=COUNT, moe_intermediate_size=INTERMEDIATE, hidden_act=ACTIVATIONS[activation], **sizes
    )
    config._experts_implementation = "eager"
    theirs = Qwen3MoeExperts(config)
    if routing.scoring == "softmax":
        router = Qwen3MoeTopKRouter(config)
    else:
        router = Glm4MoeTopkRouter(Glm4MoeConfig(n_routed_experts=COUNT, **sizes))
    for weight in (*theirs.parameters(), router.weight):
        weight.copy_(torch.from_numpy(trial.noise(*weight.shape, spread=0.3)))
    experts = [
        Expert(*(stored(trial, weight.detach().numpy()) for weight in (*both.chunk(2), down)))
        for both, down in zip(theirs.gate_up_proj, theirs.down_proj, strict=True)
    ]
    kernels, x, add = trial.kernels, trial.noise(4, HIDDEN), trial.noise(4, HIDDEN)
    logits, weights, chosen = router(torch.from_numpy(x))
    ours = kernels.experts(experts, routing, activation)(*map(kernels.upload, (x, logits.numpy(), add)))
    trial.close("experts", kernels.download(ours), add + theirs(torch.from_numpy(x), chosen, weights).numpy())


def check_saturated_scores(trial, routing):
    """Sigmoids that are all 1 or all 0, and logits of -inf, against the reference."""
    shapes = [(INTERMEDIATE, HIDDEN), (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)]
    experts = [Expert(*(stored(trial, trial.noise(*shape)) for shape in shapes)) for _ in range(COUNT)]
    rows = [[20, 21, 24, 22, 23], [-200, -201, -204, -202, -203], [1, -np.inf, -np.inf, 2, -np.inf]]
    inputs = [trial.noise(3, HIDDEN), np.array(rows, np.float32), trial.noise(3, HIDDEN)]
    trial.agree("experts", lambda k: k.experts(experts, routing, "silu")(*map(k.upload, inputs)))
