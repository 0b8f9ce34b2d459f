"""Each stored format beyond block FP8 and GPTQ, against transformers on a twin that is multiplied out."""

import math
import sys

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file

from ninelives.config.operations import operations
from ninelives.errors import StartupError
from ninelives.gpu.worker.loading import load_model
from ninelives.kernels import open_kernels
from ninelives.models.manifest import manifest
from ninelives.selfcheck.checks import check
from ninelives.specs.sharding import Cut
from ninelives.weights.checkpoint import Checkpoint
from ninelives.weights.formats import take_weight
from ninelives.weights.slices import slice_of
from ninelives.weights.stored import Stored
from tests.gpu.ranks.grouping import open_ranks
from tests.gpu.worker.driving import BACKENDS, Host, Request, canary_of, random_tokens, worker_spec
from tests.gpu.worker.outliving import check_succession
from tests.models.test_parity import largest_error
from tests.support.dequantising import dequantised
from tests.support.tiny import write_tiny
from tests.support.tiny_quant import CONFIGS
from tests.weights.test_loading import FILE, assert_refused, edit

NAMES = [name for name in CONFIGS if name != "fp8" and not name.startswith("gptq")]
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module", params=NAMES)
def folder(request, tmp_path_factory):
    """One layer is dense and one has experts. Attention has biases, and the head is not tied."""
    folder, quant = tmp_path_factory.mktemp(request.param), request.param
    if quant == "mxfp4":
        return write_tiny(folder, "gpt_oss", quant=quant)
    return write_tiny(
        folder, "qwen3_moe", quant=quant, dtype="bfloat16", mlp_only_layers=[0], attention_bias=True
    )


@pytest.fixture(scope="module")
def ranks():
    with open_ranks(2) as group:
        yield group


def error_of(folder, hosts):
    requests = []
    for host in hosts:
        requests.append(Request(random_tokens(30)))
        host.generate(requests[-1:], 2)
    return largest_error(folder, requests)


def test_it_matches_transformers(folder):
    assert error_of(folder, (Host(folder, kernels) for kernels in BACKENDS)) < 1e-3


@pytest.mark.slow
def test_it_matches_transformers_on_two_ranks(folder, ranks):
    ways = [("reference", False), ("cpu", False), ("cpu", True)]
    hosts = (ranks.host(folder, kernels, expert_parallel=by_expert) for kernels, by_expert in ways)
    assert error_of(folder, hosts) < 1e-3


@pytest.mark.slow
def test_two_ranks_round_to_fp8_at_load_as_one_does(tmp_path, ranks):
    plain = worker_spec(write_tiny(tmp_path, "qwen3_moe", mlp_only_layers=[0]))
    spec = replace(plain, model=replace(plain.model, load_as="fp8"))
    ranks.load(replace(spec, ranks=2, neighbours=2))
    assert ranks.canary == pytest.approx(canary_of(spec), abs=1e-4)
    assert ranks.canary != pytest.approx(canary_of(plain), abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "quant"),
    [
        ("qwen3_5_moe", "modelopt_mixed"),
        ("llama", "modelopt_fp8"),
        ("gemma4_moe", "modelopt_nvfp4"),
        ("ministral3", "fp8_mistral"),
        ("glm4_moe", "awq"),
        ("minimax_m2", "ct_w4a16"),
    ],
)
def test_other_families_match_transformers_in_the_formats_that_they_are_published_in(tmp_path, kind, quant):
    write_tiny(tmp_path, kind, quant=quant)
    assert error_of(tmp_path, (Host(tmp_path, kernels) for kernels in BACKENDS)) < 1e-3


def test_the_forecast_lists_its_tensors_exactly(folder):
    tensors = manifest(worker_spec(folder).model)
    listed = {name: (one.shape, f"torch.{one.dtype}") for one in tensors for name in one.names()}
    # Mistral's names for two tensors cannot be told from its config.json.
    stored = {
        name.replace("scale_inv", "scale").replace("activation_", "input_"): (one.shape, str(one.dtype))
        for name, one in load_file(folder / FILE).items()
    }
    assert listed == stored


def test_dummy_weights_give_logits_of_unit_spread_on_both_backends(folder):
    ours, oracle = (canary_of(worker_spec(folder, kernels, load_format="dummy")) for kernels in BACKENDS)
    assert ours == pytest.approx(oracle, abs=1e-3)
    assert 0.5 - math.log(worker_spec(folder).model.vocab_size) < max(ours) < -1


@pytest.mark.parametrize("quant", ["awq", "ct_w4a16_asym", "ct_w8a16", "ct_nvfp4", "ct_fp8_block"])
def test_a_slice_at_any_output_reads_no_codes_until_it_is_packed(tmp_path, monkeypatch, quant):
    spec, read = worker_spec(write_tiny(tmp_path, quant=quant)).model, Stored.read
    hidden, width = spec.hidden_size, spec.mlp_width
    with monkeypatch.context() as patch:
        patch.setattr(Stored, "read", lambda one, *rest: read(one, *rest) if one.size_bytes <= 4 else 1 / 0)
        whole = take_weight(Checkpoint.open(tmp_path), spec.quant, DOWN, (hidden, width), has_bias=False)
        weight = slice_of(whole, Cut(13, 50, hidden, 1), Cut(48, width, width, 48))
    values = open_kernels("reference").linear([weight], [])(torch.eye(width - 48))
    expected = dequantised(load_file(tmp_path / FILE), CONFIGS[quant])[f"{DOWN}.weight"][13:50, 48:]
    np.testing.assert_allclose(values.T, expected, rtol=1e-6)


@pytest.mark.parametrize("quant", ["ct_mixed", "ct_w8a8", "ct_mxfp4"])
def test_dummy_weights_pass_the_self_check(tmp_path, quant):
    spec = worker_spec(write_tiny(tmp_path, "qwen3_moe", quant=quant), ranks=2)
    for operation in operations(spec.model):
        if operation.endswith((" matmul", "experts")):
            check(operation, spec, open_kernels("cpu"), open_kernels("reference"))


def test_gpt_oss_s_experts_in_another_format_are_refused(tmp_path):
    spec = worker_spec(write_tiny(tmp_path, "gpt_oss", quant="ct_nvfp4")).model
    with pytest.raises(StartupError, match="stacks experts, which are not supported in compressed-tensors"):
        manifest(spec)


@pytest.mark.parametrize("kernels", BACKENDS)
def test_a_successor_takes_over_mixed_weights(tmp_path, kernels):
    check_succession(write_tiny(tmp_path / "model", "qwen3_moe", quant="ct_mixed"), kernels)


def test_the_schemes_are_found_by_their_tensors_under_other_names(tmp_path):
    expected = canary_of(worker_spec(write_tiny(tmp_path, quant="ct_mixed")))
    assert {one.code_type for one in manifest(worker_spec(tmp_path).model)} == {None, "fp8", "int4", "nvfp4"}
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace("re:.*", "re:decoder.*"))
    assert canary_of(worker_spec(tmp_path)) == expected


@pytest.mark.parametrize(
    ("quant", "suffix"),
    [("modelopt_nvfp4", "weight_scale_2"), ("ct_nvfp4", "weight_packed"), ("fp8_tensor", "weight_scale")],
)
def test_a_fingerprint_changes_with_one_tensor(tmp_path, quant, suffix):
    def fingerprints():
        spec, found = worker_spec(tmp_path, "reference"), {}
        load_model(spec, open_kernels("reference"), lambda done, total: None, sys.maxsize, fingerprints=found)
        return found.items()

    name = f"{DOWN}.{suffix}"
    stored, before = load_file(write_tiny(tmp_path, quant=quant) / FILE)[name], fingerprints()
    edit(tmp_path, {name: stored + 1})
    assert [name for name, _ in fingerprints() - before] == [DOWN]


def test_what_older_writers_left_behind_changes_nothing(tmp_path):
    expected = canary_of(worker_spec(write_tiny(tmp_path, quant="ct_w4a16")))
    leftovers = {
        "weight_zero_point": torch.zeros(72, 7, dtype=torch.int8),
        "weight_g_idx": torch.full([112], -1, dtype=torch.int32),
        "input_zero_point": torch.zeros(1, dtype=torch.int8),
    }
    edit(tmp_path, {f"{DOWN}.{suffix}": tensor for suffix, tensor in leftovers.items()})
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace("quantization_config", "compression_config"))
    assert canary_of(worker_spec(tmp_path)) == expected


def filled(value):
    return lambda tensor: torch.full(tensor.shape, value).to(tensor.dtype)


@pytest.mark.parametrize(
    ("quant", "suffix", "damage", "words"),
    [
        ("awq", "qweight", lambda one: one.T.contiguous(), r"qweight has the shape \[9, 112\]"),
        ("awq", "qzeros", None, "lacks the tensor .*qzeros"),
        ("awq", "scales", filled(math.inf), "scales holds a scale that is not finite"),
        (
            "fp8_tensor",
            "weight_scale",
            lambda _: torch.ones(3),
            "has 3 values, but .* one, or one for each of 72",
        ),
        ("fp8_tensor", "weight_scale", lambda _: torch.ones(0), "weight_scale is empty"),
        ("fp8_tensor", "weight_scale", filled(math.nan), "not finite"),
        ("fp8_tensor", "weight", lambda one: one.float(), "stored as F32; it must be F8_E4M3"),
        ("modelopt_nvfp4", "weight_scale_2", None, "lacks the tensor .*weight_scale_2"),
        ("modelopt_nvfp4", "weight_scale_2", lambda _: torch.ones(2), "has 2 values"),
        ("modelopt_nvfp4", "weight_scale", filled(math.nan), "not finite"),
        ("modelopt_nvfp4", "pre_quant_scale", lambda _: torch.ones(112), "pre_quant_scale, which .* no use"),
        ("ct_nvfp4", "weight_global_scale", filled(0), "holds 0.0, but a scale must be finite and above 0"),
        ("ct_nvfp4", "weight_scale", lambda one: one.float(), "stored as F32; it must be F8_E4M3"),
        ("ct_mxfp4", "weight_scale", filled(255), "not finite"),
        ("ct_w8a8", "weight_scale", filled(math.inf), "not finite"),
        ("ct_w8a8", "weight_scale", None, "stored as I8"),
        ("ct_w8a8", "weight_zero_point", lambda _: torch.ones(72, 1).char(), "is not zero"),
        ("ct_w4a16", "weight_scale", lambda one: one[:, :4].clone(), r"config.json implies \[72, 7\]"),
        ("ct_w4a16_asym", "weight_zero_point", None, "lacks the tensor .*weight_zero_point"),
        ("ct_w4a16_act_order", "weight_g_idx", None, "lacks the tensor .*weight_g_idx"),
        ("ct_w4a16_act_order", "weight_g_idx", filled(7), "outside 0 to 6"),
        (
            None,
            "weight_packed",
            lambda _: torch.ones(1),
            "stored as compressed-tensors, but config.json has no",
        ),
    ],
)
def test_a_damaged_tensor_is_named(tmp_path, quant, suffix, damage, words):
    name = f"{DOWN}.{suffix}"
    stored = load_file(write_tiny(tmp_path, quant=quant) / FILE).get(name)
    edit(tmp_path, {name: damage and damage(stored)})
    assert_refused(worker_spec(tmp_path), words)
