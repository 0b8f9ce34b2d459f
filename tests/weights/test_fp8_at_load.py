"""`--quantization fp8`, against transformers on weights that torch has rounded by the same rule."""

import math
import re

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from ninelives.config.operations import operations
from ninelives.models.manifest import manifest
from ninelives.weights.formats.fp8_at_load import _to_e4m3
from tests.gpu.worker.driving import BACKENDS, Host, Request, canary_of, load, random_tokens, worker_spec
from tests.models.test_parity import largest_error
from tests.support.tiny import write_tiny
from tests.weights.test_int8 import deploy
from tests.weights.test_loading import FILE, assert_refused, edit

SPARED = re.compile(r"embed_tokens|lm_head|gate\.|router|in_proj_[ab]|conv1d|_bias")


def round_weights(folder, axis=-1):
    changes = {}
    for name, weight in load_file(folder / FILE).items():
        inputs = axis if weight.ndim == 3 else -1
        if weight.ndim > 1 and not SPARED.search(name) and weight.shape[inputs] % 2 == 0:
            scales = weight.abs().amax(inputs, keepdim=True) / 448
            changes[name] = (weight / scales).to(torch.float8_e4m3fn).float() * scales
    edit(folder, changes)
    return changes.keys()


def test_every_float_is_rounded_as_torch_rounds_it():
    highs = np.arange(0x43E0, dtype=np.uint32) << 16  # up to 448
    sizes = np.concatenate([highs | low for low in (0, 1, 0x8000, 0xFFFF)]).view(np.float32)
    values = np.concatenate([sizes, -sizes, np.float32([448, 448.0001])])
    assert np.array_equal(
        _to_e4m3(values), torch.from_numpy(values).to(torch.float8_e4m3fn).view(torch.uint8)
    )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen2", {}),  # its embedding is tied, and its MLP has an odd width
        ("qwen3_5_moe", {"conditional": False, "experts": "published"}),
        ("gpt_oss", {"intermediate_size": 40}),
        ("gemma4_moe", {}),
        ("minimax_m2", {}),
    ],
)
def test_all_but_the_vocabulary_the_routers_and_odd_widths_is_rounded(tmp_path, kind, options):
    folder, requests = write_tiny(tmp_path, kind, **options), []
    for kernels in BACKENDS:
        host, narrow = Host(folder, kernels), deploy(folder, quantization="fp8", kernels=kernels)
        host.runner = load(replace(host.spec, model=narrow.worker.model))
        requests.append(Request(random_tokens(30)))
        host.generate(requests[-1:], 2)
    assert narrow.sizes.weight_bytes < deploy(folder).sizes.weight_bytes
    assert "fp8 matmul" in operations(narrow.worker.model)
    assert largest_error(folder, requests) > 1e-3
    rounded = round_weights(folder, -2 if kind == "gpt_oss" else -1)
    assert largest_error(folder, requests) < 1e-3
    assert {name for one in manifest(narrow.worker.model) if one.code_type for name in one.names()} == rounded


def test_a_row_of_zeros_loads_and_an_infinite_weight_is_named(tmp_path):
    spec, name = worker_spec(write_tiny(tmp_path)), "model.layers.0.self_attn.o_proj.weight"
    spec = replace(spec, model=replace(spec.model, load_as="fp8"))
    edit(tmp_path, {name: torch.zeros(72, 72)})
    assert np.isfinite(canary_of(spec)).all()
    edit(tmp_path, {name: torch.full((72, 72), math.inf)})
    assert_refused(spec, "o_proj holds a weight that is not finite")
