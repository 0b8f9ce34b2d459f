"""Checkpoints that load, and the one sentence that each broken one gets."""

import json
import re

import pytest
import torch
from msgspec.structs import replace
from safetensors import safe_open
from safetensors.torch import load_file, save, save_file

from ninelives import machine
from ninelives.config.files import read_model
from ninelives.config.settings import EngineSettings
from ninelives.errors import StartupError
from ninelives.gpu.worker.setup import set_up
from ninelives.weights.checkpoint import Checkpoint, read_header
from tests.gpu.worker.driving import BACKENDS, canary_of, load, worker_spec
from tests.support.memory import growth_of_a_load, in_a_new_process
from tests.support.tiny import write_tiny
from tests.support.tiny_quant import quantise

FILE, INDEX, SHARD = "model.safetensors", "model.safetensors.index.json", "model-00002-of-00002.safetensors"
NORM = "model.norm.weight"


def edit(folder, changes):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / FILE).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, folder / FILE)


def assert_refused(spec, words):
    with pytest.raises(StartupError, match=words) as caught:
        load(spec)
    message = str(caught.value)
    assert message.endswith(".")
    assert "\n" not in message


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({NORM: None}, f"lacks the tensor {NORM}"),
        ({"lm_head.weight": None}, "lacks the tensor lm_head.weight"),
        ({NORM: torch.ones(71)}, r"shape \[71\], but config.json implies \[72\]"),
        ({NORM: torch.ones(72, dtype=torch.int8)}, "stored as I8"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(72)}, r"q_proj.bias, which .* has no use for"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, changes, words):
    edit(write_tiny(tmp_path), changes)
    assert_refused(worker_spec(tmp_path), words)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "header too small"),
        (lambda data: data[:100], "invalid header length"),
        (lambda data: data[:-1], "not fully covered"),
        (lambda data: data + b"\0", "not fully covered"),
        (lambda data: b"version https://git-lfs", "header too large"),
        (lambda data: data[:8] + b"\xff" + data[9:], "invalid UTF-8"),
        (lambda data: data.replace(b'"shape"', b'"shope"', 1), "missing field `shape`"),
        (lambda data: data.replace(b'"F32"', b'"F16"', 1), "invalid shape, data type, or offset"),
        (lambda data: data[:-9000] + data[-9096:], "not fully covered"),
        (lambda data: data.replace(b'"data_offsets":[0,', b'"data_offsets":[4,', 1), "invalid offset"),
    ],
)
@pytest.mark.parametrize(("shards", "file"), [(1, FILE), (2, SHARD)])
def test_a_damaged_file_is_named(tmp_path, shards, file, damage, words):
    path = write_tiny(tmp_path, shards=shards) / file
    path.write_bytes(damage(path.read_bytes()))
    assert_refused(worker_spec(tmp_path), f"{file} is truncated, damaged or not a safetensors file .*{words}")


def test_a_file_that_is_cut_short_while_its_header_is_parsed_is_not_the_one_mapped(tmp_path, monkeypatch):
    """The package maps it, so that would be a SIGBUS in the host."""

    def cut_and_open(*arguments):
        (tmp_path / FILE).write_bytes(b"")
        return safe_open(*arguments)

    save_file({NORM: torch.ones(3)}, tmp_path / FILE)
    expected = read_header(tmp_path / FILE)
    with monkeypatch.context() as patch:
        patch.delattr("os.memfd_create")
        assert read_header(tmp_path / FILE) == expected
    monkeypatch.setattr("ninelives.weights.checkpoint.safe_open", cut_and_open)
    assert read_header(tmp_path / FILE) == expected


def test_tensors_are_found_among_others_of_every_size_of_dtype(tmp_path):
    kinds = ["bool", "uint8", "int16", "uint32", "float64", "complex64"]
    kinds += ["float4_e2m1fn_x2", "float8_e5m2", "float8_e8m0fnu"]
    others = {kind: torch.ones(3, 8, dtype=torch.uint8).view(getattr(torch, kind)) for kind in kinds}
    others |= {"empty": torch.ones(0, 4), "scalar": torch.tensor(1.0)}
    entries, data = {}, b""
    for at, (name, other) in enumerate(others.items()):
        for key, tensor in ((name, other), (f"after {name}", torch.full([2], float(at)))):
            alone = save({key: tensor})
            start = 8 + int.from_bytes(alone[:8], "little")
            offsets = [len(data), len(data := data + alone[start:])]
            entries[key] = json.loads(alone[8:start])[key] | {"data_offsets": offsets}
    header = json.dumps(entries, sort_keys=True).encode()
    (tmp_path / FILE).write_bytes(len(header).to_bytes(8, "little") + header + data)
    checkpoint = Checkpoint.open(tmp_path)
    assert checkpoint.left_bytes == len(data)
    for at, name in enumerate(others):
        assert checkpoint.take(f"after {name}", 2).widened().tolist() == [at, at]


@pytest.mark.parametrize(("shards", "file"), [(1, FILE), (2, SHARD)])
def test_a_missing_file_is_named(tmp_path, shards, file):
    (write_tiny(tmp_path, shards=shards) / file).unlink()
    assert_refused(worker_spec(tmp_path), f"{file} is missing")


def test_without_an_index_every_file_is_read_whatever_its_name(tmp_path):
    names = sorted(Checkpoint.open(write_tiny(tmp_path, shards=2)).names())
    (tmp_path / "model.safetensors.index.json").unlink()
    part = (tmp_path / SHARD).rename(tmp_path / "part.safetensors")
    assert sorted(Checkpoint.open(tmp_path).names()) == names
    (tmp_path / "copy.safetensors").write_bytes(part.read_bytes())
    assert_refused(worker_spec(tmp_path), "part.safetensors both hold the tensor")


@pytest.mark.parametrize(
    ("index", "words"),
    [
        ("{", "not a readable index"),
        ("{}", "not a readable index"),
        (json.dumps({"weight_map": {NORM: 3}}), "not a readable index"),
        (json.dumps({"weight_map": {NORM: f"inner/{SHARD}"}}), "not a file in its own folder"),
        (json.dumps({"weight_map": {"absent": SHARD}}), "does not hold it"),
    ],
)
def test_a_broken_index_is_named(tmp_path, index, words):
    (write_tiny(tmp_path, shards=2) / INDEX).write_text(index)
    assert_refused(worker_spec(tmp_path), f"{INDEX} .*{words}")


def test_shards_and_needless_tensors_change_nothing(tmp_path):
    plain, sharded = write_tiny(tmp_path / "a", "qwen2"), write_tiny(tmp_path / "b", "qwen2", shards=3)
    (sharded / "adapter.safetensors").write_bytes(b"not in the index")
    expected = canary_of(worker_spec(plain))
    buffer = "model.layers.0.self_attn.rotary_emb.inv_freq"
    head = load_file(plain / FILE)["model.embed_tokens.weight"].bfloat16()
    edit(plain, {buffer: torch.ones(10), "lm_head.weight": head})
    assert canary_of(worker_spec(plain)) == canary_of(worker_spec(sharded)) == expected


@pytest.mark.parametrize("kind", ["llama", "qwen3_5", "ministral3"])
def test_a_head_of_its_own_under_a_config_that_ties_it_is_refused_with_a_way_out(tmp_path, kind):
    write_tiny(tmp_path, kind, conditional=True, tie_word_embeddings=False)
    expected = canary_of(spec := worker_spec(tmp_path))
    config = tmp_path / "config.json"
    config.write_text(
        config.read_text().replace('"tie_word_embeddings": false', '"tie_word_embeddings": true')
    )
    assert_refused(worker_spec(tmp_path), '"tie_word_embeddings": false')
    untied, _ = read_model(tmp_path, EngineSettings(hf_overrides={"tie_word_embeddings": False}))
    assert canary_of(replace(spec, model=untied)) == expected


@pytest.mark.parametrize("quant", ["modelopt_nvfp4", "ct_w4a16"])
def test_gemma_s_experts_are_also_found_under_vllm_s_name(tmp_path, quant):
    spec = worker_spec(write_tiny(tmp_path, "gemma4_moe", quant=quant), "reference")
    expected = canary_of(spec)
    tensors = load_file(tmp_path / FILE).items()
    assert any(".experts.0." in name for name, _ in tensors)
    save_file(
        {name.replace(".experts.", ".moe.experts."): one.clone() for name, one in tensors}, tmp_path / FILE
    )
    assert canary_of(spec) == expected


def quantise_module(folder, module, quant):
    name = f"{module}.weight"
    plain = {name: load_file(folder / FILE)[name]}
    edit(folder, {name: None} | quantise(plain, quant, torch.Generator().manual_seed(0), re.compile(".*")))


def test_mistral_3_uses_a_quantised_head_although_it_is_tied_by_default(tmp_path):
    write_tiny(tmp_path, "mistral", conditional=True, quant="ct_w4a16", tie_word_embeddings=False)
    quantise_module(tmp_path, "language_model.lm_head", "ct_w4a16")
    untied, _ = read_model(tmp_path, EngineSettings(hf_overrides={"tie_word_embeddings": False}))
    spec = worker_spec(tmp_path, "reference")
    assert spec.model != untied
    assert canary_of(spec) == canary_of(replace(spec, model=untied))


def test_a_draft_head_is_found_when_its_first_projection_is_quantised(tmp_path):
    write_tiny(tmp_path, "qwen3_5", quant="ct_w4a16")
    quantise_module(tmp_path, "mtp.fc", "ct_w4a16")
    spec = worker_spec(tmp_path, "reference")
    spec = replace(spec, model=replace(spec.model, loads_mtp=True))
    assert set_up(spec, lambda done, total: None).model.draft_head


@pytest.mark.parametrize("kernels", BACKENDS)
def test_too_little_memory_is_said_plainly(tmp_path, monkeypatch, kernels):
    folder = write_tiny(tmp_path)
    assert_refused(worker_spec(folder, kernels, num_pages=2**45), "too little memory for a KV cache")
    monkeypatch.setattr(machine, "available_bytes", lambda: 1000)
    assert_refused(worker_spec(folder, kernels), "too little memory for .* of weights")


def test_progress_rises_to_the_size_of_the_weights(tmp_path):
    reports = []
    set_up(worker_spec(write_tiny(tmp_path, dtype="bfloat16")), lambda *report: reports.append(report))
    total = sum(tensor.nbytes for tensor in load_file(tmp_path / FILE).values())
    assert reports == sorted(set(reports))
    assert reports[0][0] < total
    assert reports[-1] == (total, total)


@pytest.mark.parametrize("kernels", BACKENDS)
def test_memory_holds_one_narrow_copy_and_no_untouched_page(tmp_path, kernels):
    folder = write_tiny(tmp_path, "qwen2", dtype="bfloat16", vocab_size=50_000, hidden_size=384)
    grown, mapped = in_a_new_process(growth_of_a_load, worker_spec(folder, kernels, num_pages=200_000))
    assert 0.9 < grown / (folder / FILE).stat().st_size < 1.25
    assert not any(str(folder) in path for path in mapped)
