"""`--quantization int4`, against transformers on weights that torch has rounded by the same rule."""

import math

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from ninelives.config.operations import operations
from ninelives.gpu.worker.loading import load_model
from ninelives.kernels import open_kernels
from ninelives.kernels.memory import reserve
from ninelives.models.manifest import manifest
from tests.gpu.ranks.grouping import open_ranks
from tests.gpu.worker.driving import BACKENDS, Host, Request, canary_of, load, random_tokens, worker_spec
from tests.models.test_parity import largest_error
from tests.support.tiny import write_tiny
from tests.weights import test_int8
from tests.weights.test_fp8_at_load import SPARED
from tests.weights.test_int8 import deploy
from tests.weights.test_loading import FILE, assert_refused, edit

WIDE = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}


def rounded(weight):
    groups = weight.unflatten(-1, (-1, math.gcd(32, weight.shape[-1])))
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    steps = (high - low) / 15
    zeros = (-low / steps).round()
    levels = ((groups / steps).round() + zeros).clamp(0, 15) - zeros
    return (levels * (groups * levels).sum(-1, keepdim=True) / levels.square().sum(-1, keepdim=True)).flatten(
        -2
    )


def in_int4(spec, **changes):
    return replace(spec, model=replace(spec.model, load_as="int4", has_int8_tables=True), **changes)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen2", {"hidden_size": 80}),  # its embedding is tied, and its MLP has an odd width
        ("qwen3_5_moe", {"conditional": False, "experts": "published"}),
        ("gpt_oss", {"intermediate_size": 64}),
    ],
)
def test_the_vocabulary_gets_8_bits_and_all_else_but_routers_and_odd_widths_4(tmp_path, kind, options):
    folder, requests = write_tiny(tmp_path, kind, **options), []
    for kernels in BACKENDS:
        host, narrow = Host(folder, kernels), deploy(folder, quantization="int4", kernels=kernels)
        host.runner = load(replace(host.spec, model=narrow.worker.model))
        requests.append(Request(random_tokens(30)))
        host.generate(requests[-1:], 2)
    assert "int4 matmul" in operations(narrow.worker.model)
    assert largest_error(folder, requests) > 1e-2
    narrowed, tables = {}, {}
    for name, weight in load_file(folder / FILE).items():
        inputs = -2 if kind == "gpt_oss" and weight.ndim == 3 else -1
        if "embed_tokens" in name or "lm_head" in name:
            tables[name] = test_int8.rounded(weight)
        elif weight.ndim > 1 and not SPARED.search(name) and weight.shape[inputs] % 8 == 0:
            narrowed[name] = rounded(weight.transpose(inputs, -1)).transpose(inputs, -1).contiguous()
    edit(folder, narrowed | tables)
    assert largest_error(folder, requests) < 1e-3
    forecast = {name for one in manifest(narrow.worker.model) if one.code_type for name in one.names()}
    assert forecast == narrowed.keys()


def test_the_matrices_take_the_memory_that_is_forecast(tmp_path):
    spec = in_int4(worker_spec(write_tiny(tmp_path, "llama", **WIDE)))
    kernels, sizes = open_kernels("cpu", "bfloat16"), []
    kernels.place_weights(lambda size: sizes.append(size) or reserve(size))
    load_model(spec, kernels, lambda done, total: None, 1 << 30)
    forecast = sum(one.held_bytes for one in manifest(spec.model) if one.role == "matrix")
    assert sum(sizes) == pytest.approx(forecast, rel=0.02)


@pytest.mark.slow
def test_two_ranks_round_as_one_does(tmp_path):
    plain = worker_spec(write_tiny(tmp_path, "llama", **WIDE))
    with open_ranks(2) as ranks:
        ranks.load(in_int4(plain, ranks=2, neighbours=2))
        assert ranks.canary == pytest.approx(canary_of(in_int4(plain)), abs=1e-4)
        assert ranks.canary != pytest.approx(canary_of(plain), abs=1e-3)


def test_a_group_of_zeros_loads_and_an_infinite_weight_is_named(tmp_path):
    spec, name = in_int4(worker_spec(write_tiny(tmp_path))), "model.layers.0.self_attn.o_proj.weight"
    edit(tmp_path, {name: torch.zeros(72, 72)})
    assert np.isfinite(canary_of(spec)).all()
    edit(tmp_path, {name: torch.full((72, 72), math.inf)})
    assert_refused(spec, "o_proj holds a weight that is not finite")
