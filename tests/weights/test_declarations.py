"""What is read of a `quantization_config`, wherever it lies, and why a variant is refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from ninelives.config.files import read_config, read_model
from ninelives.config.settings import EngineSettings
from ninelives.errors import StartupError
from ninelives.models.manifest import manifest
from ninelives.weights.checkpoint import Checkpoint
from ninelives.weights.formats import read_quantisation
from ninelives.weights.kv_scales import kv_scale, take_kv_scales
from tests.cli.hub import MODEL, run_hub
from tests.config.test_keys import run
from tests.gpu.worker.driving import canary_of, worker_spec
from tests.models.test_reading import spoilt
from tests.support.published import FAMILY_FILES
from tests.support.tiny import write_tiny, write_weights
from tests.support.tiny_quant import CONFIGS
from tests.weights.test_loading import FILE, assert_refused, edit

ATTENTION = "model.layers.0.self_attn"
MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
LAYER = "model.language_model.layers.0"
# For each published config: modules, and the inputs that they pack together, or None if they are plain.
PUBLISHED = {
    "DeepSeek-V3.2": {"model.layers.0.mlp.up_proj": 2, "lm_head": None},
    "DeepSeek-V4.1-Flash": "Experts in fp4",
    "Gemma-4-31B-IT-NVFP4": {f"{LAYER}.mlp.up_proj": 16, f"{LAYER}.self_attn.q_proj": None},
    "Kimi-K2.5": {"model.layers.1.mlp.experts.0.up_proj": 8, "model.layers.0.mlp.up_proj": None},
    "Kimi-K3": {"model.layers.1.mlp.experts.0.up_proj": 32, f"{ATTENTION}.o_proj": None},
    "Llama-3.1-70B-Instruct-FP8": {f"{ATTENTION}.o_proj": 2, "lm_head": None},
    "MiniMax-M2.7": {"model.layers.0.block_sparse_moe.experts.0.w1": 2, "lm_head": None},
    "MiniMax-M3-NVFP4": "algorithm MXFP8",
    "Qwen3.6-27B-NVFP4": {
        f"{LAYER}.linear_attn.out_proj": 2,
        "lm_head": 16,
        "mtp.layers.0.mlp.up_proj": None,
    },
    "Qwen3.6-35B-A3B-NVFP4": {f"{LAYER}.mlp.experts.0.up_proj": 16, f"{LAYER}.mlp.gate": None},
    "gpt-oss-20b": {"model.layers.0.mlp.experts.down_proj": 32, f"{ATTENTION}.o_proj": None},
}


def compressed(name="ct_w4a16", **weights):
    (group,) = CONFIGS[name]["config_groups"].values()
    return CONFIGS[name] | {"config_groups": {"one": group | {"weights": group["weights"] | weights}}}


def grouped(**changes):
    return CONFIGS["ct_w4a16"] | {"config_groups": {"one": compressed()["config_groups"]["one"] | changes}}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (CONFIGS["awq"] | {"bits": 8}, "AWQ weights of 8 bits"),
        (CONFIGS["awq"] | {"version": "gemv"}, "version gemv"),
        (CONFIGS["awq"] | {"group_size": 12}, "group size 12"),
        (CONFIGS["fp8_tensor"] | {"fmt": "e5m2"}, "in e5m2"),
        (CONFIGS["modelopt_nvfp4"] | {"quant_algo": "NVFP4_AWQ"}, "algorithm NVFP4_AWQ"),
        (CONFIGS["modelopt_nvfp4"] | {"group_size": 32}, "groups of 32"),
        (MIXED, "needs quantized_layers"),
        (MIXED | {"quantized_layers": {"lm_head": {"quant_algo": "MXFP8"}}}, "algorithm MXFP8"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, r"Sparse .*sparse-24-bitmask"),
        (compressed() | {"transform_config": {"config_groups": {"R4": {}}}}, "transform_config"),
        (compressed() | {"ignore": ["re:("]}, "invalid pattern"),
        (grouped(format="marlin-24"), "format marlin-24"),
        (grouped(format="dense"), "format dense"),
        (grouped(targets=["Embedding"]), "quantised embedding"),
        (compressed(num_bits=3), "int weights of 3 bits"),
        (compressed(group_size=12), "groups of 12"),
        (compressed(strategy="tensor"), "strategy tensor"),
        (compressed("ct_w8a8", symmetric=False), "must be symmetric"),
        (compressed("ct_nvfp4", group_size=64), "float weights of 4 bits"),
    ],
)
def test_a_variant_that_is_not_served_is_named(config, words):
    with pytest.raises(StartupError, match=words):
        read_quantisation(config)


@pytest.mark.parametrize("config", [grouped(weights=None), MIXED | {"quant_algo": None}])
def test_a_checkpoint_that_quantises_no_weight_is_plain(config):
    assert read_quantisation(config) is None


@pytest.mark.parametrize("quant", ["awq", "fp8_tensor", "modelopt_mixed", "ct_fp8_block", "ct_nvfp4"])
def test_a_wrong_value_is_refused_or_leaves_a_forecast(tmp_path, quant):
    path, refused = write_tiny(tmp_path, quant=quant, num_hidden_layers=1) / "config.json", 0
    config = json.loads(path.read_text())
    for spoilt_part in spoilt({"quantization_config": config["quantization_config"]}):
        path.write_text(json.dumps(config | spoilt_part))
        try:
            assert all(min(one.shape, default=1) > 0 for one in manifest(read_model(tmp_path)[0]))
        except StartupError:
            refused += 1
    assert refused > 8


@pytest.mark.skipif(not FAMILY_FILES.is_dir(), reason="needs the published configs")
def test_every_published_config_is_read_or_refused_for_its_reason(tmp_path):
    seen = set()
    for path in FAMILY_FILES.glob("*.config.json"):
        folder = tmp_path / (name := path.name.removesuffix(".config.json"))
        folder.mkdir()
        for file in FAMILY_FILES.glob(f"{name}.*"):
            shutil.copyfile(file, folder / file.name.removeprefix(f"{name}."))
        declared, expected = read_config(folder).get("quantization_config"), PUBLISHED.get(name, {})
        seen.add(name)
        if isinstance(expected, str):
            with pytest.raises(StartupError, match=expected):
                read_quantisation(declared)
            continue
        quant = read_quantisation(declared)
        assert bool(quant) == bool(declared), name
        assert {one: (own := quant.declared_for(one)) and own.pack_factor for one in expected} == expected
    assert seen >= PUBLISHED.keys()


@pytest.mark.parametrize(
    ("quant", "right", "wrong"),
    [
        ("modelopt_fp8", "modelopt", "fp8"),
        ("ct_w4a16", "compressed-tensors", "awq"),
        ("awq", "awq_marlin", "gptq"),
    ],
)
def test_the_flag_must_agree_with_the_checkpoint(tmp_path, quant, right, wrong):
    write_tiny(tmp_path, quant=quant)
    assert read_model(tmp_path, EngineSettings(quantization=right)) == read_model(tmp_path)
    with pytest.raises(
        StartupError, match=f"is {wrong}, but the checkpoint is {right.removesuffix('_marlin')}"
    ):
        read_model(tmp_path, EngineSettings(quantization=wrong))


def test_modelopt_s_own_file_comes_from_the_hub_before_any_weights(tmp_path):
    script = f"from ninelives.config.source import *; print(Source({MODEL!r}).fetch(SMALL_FILES), end='')"
    with run_hub(write_tiny(tmp_path / "model", quant="modelopt_fp8"), tmp_path / "home") as hub:
        cached = Path(run(script, **hub.env).stdout)
    assert not (cached / FILE).exists()
    assert read_model(cached)[0].quant.method == "modelopt"


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        ({}, [1, 1]),
        ({"k_scale": [0.5], "v_scale": [0.25], "q_scale": [0.0], "k_zero_point": [0.0]}, [0.5, 0.25]),
        ({"k_proj.k_scale": 0.5, "v_proj.v_scale": 0.25, "attn.prob_scale": 2.0}, [0.5, 0.25]),
        ({"attn.k_scale": [[[0.5]], [[2.0]]]}, [2, 1]),
        ({"kv_scale": 0.5}, [0.5, 0.5]),
        ({"k_proj.output_scale": 0.5, "v_proj.output_scale": 4.0}, [0.5, 4]),
    ],
)
def test_kv_scales_are_taken_under_each_of_their_names(tmp_path, tensors, expected):
    write_weights(tmp_path, {f"{ATTENTION}.{name}": torch.tensor(one) for name, one in tensors.items()}, 1)
    checkpoint = Checkpoint.open(tmp_path)
    assert list(map(kv_scale, take_kv_scales(checkpoint, ATTENTION))) == expected
    checkpoint.check_all_taken()


def test_kv_scales_leave_a_plain_cache_alone_and_a_wrong_one_is_named(tmp_path):
    expected = canary_of(worker_spec(write_tiny(tmp_path, quant="modelopt_fp8")))
    edit(tmp_path, {f"{ATTENTION}.k_proj.k_scale": torch.tensor(0.02)})
    assert canary_of(worker_spec(tmp_path)) == expected
    edit(tmp_path, {f"{ATTENTION}.v_proj.v_scale": torch.tensor(-1.0)})
    assert_refused(worker_spec(tmp_path), "v_proj.v_scale holds -1.0")


def test_mistral_s_own_copy_of_the_weights_is_not_read(tmp_path):
    expected = canary_of(worker_spec(write_tiny(tmp_path)))
    shutil.copy(
        (tmp_path / FILE).rename(tmp_path / "weights.safetensors"), tmp_path / "consolidated.safetensors"
    )
    assert canary_of(worker_spec(tmp_path)) == expected
