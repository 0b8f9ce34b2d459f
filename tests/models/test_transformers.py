"""Models that run through transformers' own code: against transformers, and those that must be refused."""

import json
import math
import shutil
import sys
from functools import partial

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.gpt2 import modeling_gpt2

from ninelives.config.files import read_model
from ninelives.config.settings import EngineSettings
from ninelives.errors import StartupError
from ninelives.models.manifest import manifest, weight_bytes
from ninelives.models.transformers import probe
from ninelives.models.transformers import spec as reading
from tests.cli.test_plan import plan  # noqa: F401 (a fixture)
from tests.gpu.worker import driving
from tests.gpu.worker.driving import Host, Request, canary_of, random_tokens, worker_spec
from tests.models.test_parity import largest_error
from tests.support.published import FAMILY_FILES
from tests.support.tiny import write_tiny
from tests.support.tiny_transformers import CONFIGS, SIZES, error_against, write_architecture

# ruff: noqa: F811
FORCED = EngineSettings(model_impl="transformers")
GPT2 = "GPT2LMHeadModel"
needs_published = pytest.mark.skipif(not FAMILY_FILES.is_dir(), reason="the published configs are not here")


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch):
    """A child would import torch for each model, and see no planted fault."""
    monkeypatch.setattr(reading, "ask_probe", probe.answer)
    monkeypatch.setattr(reading, "_answer", reading._answer.__wrapped__)
    monkeypatch.setattr(driving, "read_model", partial(read_model, settings=FORCED))


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("gpt2")), write_architecture(folder, GPT2)


def served(folder, kernels="cpu", **changes):
    """Prompts that pass the windows, in chunks and side by side, and then one from the cache."""
    host = Host(folder, kernels, **changes)
    requests = [Request(random_tokens(length, length)) for length in (1, 17, 70)]
    host.generate(requests, 3, chunk=29)
    host.generate([cached := host.after_hit(requests[-1], 3)], 3)
    return [*requests, cached]


def count_of(spec):
    return sum(tensor.copies * math.prod(tensor.shape) for tensor in manifest(spec))


def stored_count(model):
    return sum({id(one): one.numel() for one in model.state_dict(keep_vars=True).values()}.values())


def with_config(folder, **config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("architecture", "kernels"), [*((one, "cpu") for one in CONFIGS), (GPT2, "reference")]
)
def test_tiny_models_match_transformers(tmp_path, architecture, kernels):
    model = write_architecture(tmp_path, architecture)
    assert error_against(model, served(tmp_path, kernels)) < 1e-3
    assert count_of(read_model(tmp_path, FORCED)[0]) == stored_count(model)


@pytest.mark.parametrize(
    ("kind", "quant"), [("llama", "gptq_asym"), ("qwen3_moe", "fp8"), ("qwen3_moe", None)]
)
def test_formats_and_fused_experts_go_through_the_loader(tmp_path, kind, quant):
    sizes = {"intermediate_size": 104} if kind == "llama" else {}
    folder = write_tiny(tmp_path, kind, quant=quant, **sizes)
    assert largest_error(folder, served(folder)) < 1e-3
    assert weight_bytes(read_model(folder, FORCED)[0]) == pytest.approx(
        weight_bytes(read_model(folder)[0]), 0.05
    )


def test_the_model_holds_no_matrix_that_the_kernels_do(tmp_path):
    write_architecture(tmp_path, "Gemma3ForConditionalGeneration")
    model = Host(tmp_path).runner.loaded.model._model
    assert {one.ndim for one in model.parameters()} == {1}


def test_gpt2_s_published_names_are_read_and_a_stray_tensor_is_refused(tmp_path, gpt2):
    folder, model = shutil.copytree(gpt2[0], tmp_path / "old"), gpt2[1]
    stored = load_file(gpt2[0] / "model.safetensors")
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in stored.items()}
    save_file(tensors := tensors | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)}, folder / "model.safetensors")
    assert error_against(model, served(folder)) < 1e-3
    for name, words in {"h.2.ln_1.weight": "has no use for", "lm_head.weight": "they differ"}.items():
        save_file(tensors | {name: tensors["wte.weight"] + 1}, folder / "model.safetensors")
        with pytest.raises(StartupError, match=words):
            Host(folder)


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": "bfloat16", "load_format": "dummy"},
        {"page_size": 1, "num_pages": 1, "max_length": 2, "max_step_tokens": 1},
        {"page_size": 4, "num_pages": 3, "max_step_tokens": 3},
    ],
)
def test_a_start_passes_its_comparison_with_dummy_weights_and_in_any_pool(gpt2, changes):
    assert all(map(math.isfinite, canary_of(worker_spec(gpt2[0], **changes))))


def test_a_token_that_is_not_finite_fails_only_its_own_row(tmp_path):
    model = write_architecture(tmp_path, "MixtralForCausalLM")
    model.model.embed_tokens.weight.data[7] = math.nan
    model.save_pretrained(tmp_path)
    requests = [Request([20, 21]), Request([30, 7, 31]), Request([40, 41, 42])]
    assert [bool(result.fault) for result in Host(tmp_path).step(requests)] == [False, True, False]
    assert error_against(model, requests[::2]) < 1e-3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_model_that_disagrees_with_transformers_own_attention_is_refused(gpt2, monkeypatch, dtype):
    eager = modeling_gpt2.eager_attention_forward

    def planted(module, query, *rest, **options):
        gain = {"float32": 1.05, "bfloat16": -1}[dtype] if module.layer_idx else 1
        return eager(module, gain * query, *rest, **options)

    monkeypatch.setattr(modeling_gpt2, "eager_attention_forward", planted)
    with pytest.raises(
        StartupError, match=rf"{GPT2} is not supported: .* disagrees .* transformer\.h\.1\.attn"
    ):
        Host(gpt2[0], dtype=dtype)


def _far(x, cache, position_ids):
    return x * (1 + (cache.get_seq_length() > 400)) if cache is not None else x


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda x, cache, position_ids: x + 0.01 * x.roll(1, 1), "mixes tokens outside attention"),
        (
            lambda x, cache, position_ids: x * (1 + (position_ids.max() > 400)),
            "longest sequence in the batch",
        ),
        (_far, "counts positions by itself"),
    ],
)
def test_what_a_short_prompt_might_not_show_is_refused_from_the_config(gpt2, monkeypatch, fault, words):
    forward = modeling_gpt2.GPT2Block.forward

    def planted(self, x, cache, *rest, **options):
        return forward(self, fault(x, cache, options["position_ids"]), cache, *rest, **options)

    monkeypatch.setattr(modeling_gpt2.GPT2Block, "forward", planted)
    with pytest.raises(StartupError, match=f"{GPT2} is not supported: .*{words}"):
        read_model(gpt2[0])


@pytest.mark.parametrize(
    ("architecture", "config", "words"),
    [
        ("DeepseekV3ForCausalLM", {"model_type": "deepseek_v3", "kv_lora_rank": 16}, "latent attention"),
        ("NemotronHForCausalLM", {"model_type": "nemotron_h", "mamba_num_heads": 4}, "Mamba-2"),
        ("Llama4ForCausalLM", {"model_type": "llama4_text"}, "chunked attention"),
        (
            "Lfm2ForCausalLM",
            {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]},
            "convolutions",
        ),
        ("BloomForCausalLM", {"model_type": "bloom"}, "does not use the attention interface"),
        ("FalconForCausalLM", {"model_type": "falcon", "alibi": True, "head_dim": None}, "bias"),
        ("BertLMHeadModel", {"model_type": "bert"}, "bidirectional"),
        (
            "BertForMaskedLM",
            {"model_type": "bert"},
            "decoder that transformers has for bert is BertLMHeadModel",
        ),
        ("OwnForCausalLM", {"model_type": "own", "auto_map": {}}, "does not know .* own code is never run"),
        ("GemmaForCausalLM", {"model_type": "gemma", "hidden_size": "wide"}, "cannot run it .*hidden_size"),
    ],
)
def test_what_paged_attention_cannot_serve_is_refused_by_name(tmp_path, architecture, config, words):
    config = {key: value for key, value in (SIZES | config).items() if value is not None}
    with pytest.raises(StartupError, match=f"{architecture} is not supported: .*{words}"):
        read_model(with_config(tmp_path, architectures=[architecture], **config))


def test_the_plan_says_which_promises_hold(plan, tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [3.0] * 6}
    config = SIZES | {"model_type": "phi3", "original_max_position_embeddings": 64, "rope_scaling": rope}
    folder = with_config(tmp_path, architectures=["Phi3ForCausalLM"], **config)
    planned = plan(folder, "--json")
    assert (planned["max_model_len"], list(planned["kernels"])) == (64, ["matmul", "attention", "sampling"])
    assert "Phi3ForCausalLM runs through transformers' code" in planned["notices"][0]
    assert "LongRoPE" in planned["notices"][1]
    for flags, words in {
        ("-tp", 2): "on one rank and not on 2",
        ("--deterministic",): "leave out --deterministic",
        ("--model-impl", "vllm"): "Phi3ForCausalLM has no native family",
    }.items():
        with pytest.raises(StartupError, match=words):
            plan(folder, *flags)


def test_a_probe_that_hangs_or_dies_is_reported(gpt2, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(reading, "module_command", lambda *_: [sys.executable, "-c", "exit('no torch')"])
    with pytest.raises(StartupError, match=r"status 1 \(no torch\)"):
        reading.ask_probe("{}")
    monkeypatch.setattr(reading, "module_command", lambda *_: [sys.executable, "-c", "while True: pass"])
    monkeypatch.setattr(reading, "PROBE_TIMEOUT_S", 0.1)
    with pytest.raises(StartupError, match="did not build the model"):
        reading.ask_probe("{}")


def published(folder, name):
    shutil.copy(FAMILY_FILES / f"{name}.config.json", folder / "config.json")
    return folder


@needs_published
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["gemma-3-27b-it", "Muse-Glimmer-30B", "MiMo-V2-Flash"],
)
def test_a_published_config_plans_with_transformers_count(plan, tmp_path, name):
    folder = published(tmp_path, name)
    assert plan(folder, "--device-memory", "400GiB", "--json")["full_length_requests"]
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    tensors = (one for one in manifest(read_model(folder)[0]) if one.role != "scales")
    assert sum(one.copies * math.prod(one.shape) for one in tensors) == stored_count(model)


@needs_published
@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("DeepSeek-*", "latent attention"),
        ("GLM-5*", "latent attention"),
        ("Kimi-*", "latent attention"),
        ("NVIDIA-Nemotron-*", "Mamba-2"),
        ("Llama-4-*", "chunked attention"),
        ("MiniMax-M3-*", "sparse attention"),
    ],
)
def test_a_published_config_is_refused_with_the_true_reason(tmp_path, pattern, words):
    paths = list(FAMILY_FILES.glob(f"{pattern}.config.json"))
    assert paths
    for path in paths:
        with pytest.raises(StartupError, match=f"is not supported: it has {words}"):
            read_model(published(tmp_path, path.name.removesuffix(".config.json")))
