"""The manifest and the memory arithmetic, against the published totals and against tiny checkpoints."""

import json
import math
import shutil

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from ninelives.config.files import file_notices, read_model
from ninelives.config.settings import EngineSettings
from ninelives.models.manifest import manifest, weight_bytes
from tests.support import tiny_families
from tests.support.published import FAMILY_FILES, QWEN_FILES
from tests.support.tiny import write_tiny
from tests.support.tiny_quant import PUBLISHED_FP8, PUBLISHED_GPTQ

needs_real = pytest.mark.skipif(
    not QWEN_FILES.is_dir(), reason="the published configs are not beside the project"
)
FORMATS = {"bf16": None, "fp8": PUBLISHED_FP8, "gptq": PUBLISHED_GPTQ}


def read_real(folder, name, form="bf16"):
    config = json.loads((QWEN_FILES / f"{name}.config.json").read_text())
    if FORMATS[form]:
        config["quantization_config"] = FORMATS[form]
    (folder / "config.json").write_text(json.dumps(config))
    return read_model(folder)


def totals(tensors):
    return sum(t.copies for t in tensors), sum(t.copies * t.size_bytes for t in tensors)


@needs_real
@pytest.mark.parametrize(
    ("name", "form", "count", "size_bytes"),
    [
        ("0.8B", "bf16", 488, 1_746_882_752),
        ("27B", "bf16", 1_199, 55_562_872_800),
        ("35B-A3B", "bf16", 1_811, 71_903_655_008),
        ("35B-A3B", "fp8", 64_196, 37_454_799_072),
        ("35B-A3B", "gptq", 124_611, 24_403_162_208),
        ("122B-A10B", "bf16", 1_949, 250_173_007_840),
        ("122B-A10B", "fp8", 76_656, 127_152_313_312),
        ("122B-A10B", "gptq", 149_309, 78_844_078_048),
        ("397B-A17B", "bf16", 2_924, 806_795_875_168),
        ("397B-A17B", "fp8", 189_042, 406_125_181_280),
        ("397B-A17B", "gptq", 371_444, 235_657_499_488),
    ],
)
def test_the_manifest_adds_up_to_the_published_totals(tmp_path, name, form, count, size_bytes):
    spec, _ = read_real(tmp_path, f"Qwen3.5-{name}", form)
    assert totals(manifest(spec)) == (count, size_bytes)


@needs_real
@pytest.mark.parametrize("name", ["0.6B", "8B", "32B", "30B-A3B"])
def test_a_qwen3_manifest_has_the_parameters_that_transformers_builds(tmp_path, name):
    spec, _ = read_real(tmp_path, f"Qwen3-{name}")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    assert totals(manifest(spec))[1] == 2 * model.num_parameters()


def count_values(spec):
    """As if the checkpoint were not quantised. transformers builds no draft head."""
    tensors = (one for one in manifest(replace(spec, quant=None)) if not one.name.startswith("mtp."))
    return sum(one.copies * math.prod(one.shape) for one in tensors)


def count_in_transformers(config):
    with torch.device("meta"):
        model = tiny_families.build(config)
    return sum(one.numel() for one in set(model.state_dict(keep_vars=True).values()))


@needs_real
@pytest.mark.parametrize(
    "name",
    [
        "gemma-4-26B-A4B", "Gemma-4-31B-IT-NVFP4", "gpt-oss-20b", "gpt-oss-120b", "MiniMax-M2.7",
        "Meta-Llama-3.1-8B", "Llama-3.1-70B-Instruct-FP8", "Qwen3.6-27B-NVFP4", "Qwen3.6-35B-A3B-NVFP4",
        "Qwen3.8-2.4T-A95B", "SmolVLM-256M-Instruct", "Qwen3-VL-2B-Instruct",
    ],
)  # fmt: skip
def test_a_native_family_s_published_config_adds_up_to_transformers_count(tmp_path, name):
    for path in FAMILY_FILES.glob(f"{name}.*.json"):
        shutil.copy(path, tmp_path / path.name.removeprefix(f"{name}."))
    spec, _ = read_model(tmp_path)
    assert count_values(spec) == count_in_transformers(json.loads((tmp_path / "config.json").read_text()))
    assert file_notices(tmp_path, spec, EngineSettings()) == []


@pytest.mark.parametrize(
    ("kind", "conditional"), [*((kind, False) for kind in tiny_families.KINDS), ("gemma4", True)]
)
def test_a_tiny_config_adds_up_to_transformers_count(tmp_path, kind, conditional):
    spec, _ = read_model(write_tiny(tmp_path, kind, conditional=conditional))
    assert count_values(spec) == count_in_transformers(json.loads((tmp_path / "config.json").read_text()))
    assert file_notices(tmp_path, spec, EngineSettings()) == []


@needs_real
@pytest.mark.parametrize("name", ["32B", "30B-A3B"])
def test_fp8_weights_take_little_more_than_half(tmp_path, name):
    plain, fp8 = (weight_bytes(read_real(tmp_path, f"Qwen3-{name}{end}")[0]) for end in ("", "-FP8"))
    assert 0.5 < fp8 / plain < 0.55


@needs_real
@pytest.mark.parametrize(
    ("name", "state_bytes", "kv_bytes", "end"),
    [
        ("Qwen3.5-0.8B", 18_874_368 + 663_552, 12_288, 248044),
        ("Qwen3.5-27B", 150_994_944 + 2_949_120, 65_536, 248044),
        ("Qwen3.5-35B-A3B", 62_914_560 + 1_474_560, 20_480, 248044),
        ("Qwen3.5-122B-A10B", 150_994_944 + 2_654_208, 24_576, 248044),
        ("Qwen3.5-397B-A17B", 188_743_680 + 3_317_760, 30_720, 248044),
        ("Qwen3-30B-A3B", 0, 98_304, 151645),
    ],
)
def test_state_and_kv_sizes_and_the_end_of_text(tmp_path, name, state_bytes, kv_bytes, end):
    spec, generation = read_real(tmp_path, name)
    assert (spec.state_bytes("bfloat16"), spec.kv_bytes_per_token("bfloat16")) == (state_bytes, kv_bytes)
    assert generation["eos_token_id"] == [end]


@pytest.mark.parametrize("quant", [None, "fp8", "gptq", "gptq_act_order"])
@pytest.mark.parametrize(
    ("kind", "conditional"),
    [
        ("qwen3", False),
        ("qwen3_moe", False),
        ("qwen3_5", True),
        ("qwen3_5_moe", True),
        ("qwen3_5_moe", False),
    ],
)
def test_the_manifest_lists_a_tiny_checkpoint_exactly(tmp_path, kind, conditional, quant):
    write_tiny(tmp_path, kind, conditional=conditional, quant=quant, dtype="bfloat16", experts="published")
    stored = load_file(tmp_path / "model.safetensors")
    tensors = manifest(read_model(tmp_path)[0])
    listed = {name: (t.shape, f"torch.{t.dtype}") for t in tensors for name in t.names()}
    assert listed == {name: (tuple(tensor.shape), str(tensor.dtype)) for name, tensor in stored.items()}
    assert totals(tensors) == (len(stored), sum(tensor.nbytes for tensor in stored.values()))


def test_skipped_tensors_take_no_memory(tmp_path):
    folders = [write_tiny(tmp_path / str(flag), "qwen3_5_moe", conditional=flag) for flag in (True, False)]
    settings = EngineSettings(language_model_only=True)
    whole, text = (weight_bytes(read_model(folder, settings)[0]) for folder in folders)
    assert whole == text == sum(t.nbytes for t in load_file(folders[1] / "model.safetensors").values())


@pytest.mark.parametrize("quant", ["ct_w4a16", "modelopt_nvfp4"])
def test_a_head_that_is_excluded_under_transformers_name_is_forecast_plain(tmp_path, quant):
    write_tiny(tmp_path, "mistral", conditional=True, quant=quant, tie_word_embeddings=False)
    stored = load_file(tmp_path / "model.safetensors")["language_model.lm_head.weight"]
    head = [tensor for tensor in manifest(read_model(tmp_path)[0]) if "lm_head" in tensor.name]
    assert [(one.name, one.held_bytes) for one in head] == [("language_model.lm_head.weight", stored.nbytes)]
