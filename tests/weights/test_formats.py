"""Quantised and dummy weights: what is accepted, what is refused, and what they cost in memory."""

import json
import math
import subprocess
import sys

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save_file

from ninelives.models.dummy import dummy_checkpoint
from ninelives.models.manifest import manifest, weight_bytes
from tests.gpu.worker.driving import BACKENDS, Host, Request, canary_of, random_tokens, worker_spec
from tests.models.test_parity import largest_error
from tests.support.tiny import write_tiny, write_weights
from tests.support.tiny_quant import PUBLISHED_FP8, PUBLISHED_GPTQ
from tests.weights.test_loading import FILE, assert_refused, edit

DOWN = "model.layers.1.mlp.down_proj"
MEASURE = """
import sys, msgspec
from pathlib import Path
from ninelives.gpu.worker.runner import Runner
from ninelives.gpu.worker.setup import set_up
from ninelives.kernels import warm_up
from ninelives.specs.worker import WorkerSpec
def read(key):
    return 1024 * int(Path("/proc/self/status").read_text().split(key + ":")[1].split()[0])
warm_up("cpu")
before = read("VmRSS")
spec = msgspec.json.decode(sys.argv[1], type=WorkerSpec)
runner = Runner(spec, set_up(spec, lambda *_: None))
print(read("VmRSS") - before, read("VmHWM") - before)
"""


def integers(shape, value):
    return torch.full(shape, value, dtype=torch.int32)


@pytest.mark.parametrize("kernels", BACKENDS)
@pytest.mark.parametrize("quant", ["fp8", "gptq_act_order"])
def test_each_module_has_the_format_of_its_own_tensors(tmp_path, quant, kernels):
    folder = write_tiny(tmp_path / "mixed", "qwen3_moe", quant=quant)
    plain = load_file(write_tiny(tmp_path / "plain", "qwen3_moe", experts="published") / FILE)
    spared = ("0.self_attn.k_proj", "experts.0.up_proj", "experts.3.gate_proj", "1.mlp.experts.5.down_proj")
    tensors = load_file(folder / FILE)
    changes = {name: None for name in tensors if name.rpartition(".")[0].endswith(spared)}
    edit(folder, changes | {name: t for name, t in plain.items() if name.rpartition(".")[0].endswith(spared)})
    request = Request(random_tokens(30))
    Host(folder, kernels).generate([request], 3)
    assert largest_error(folder, [request]) < 1e-3


@pytest.mark.parametrize(
    ("quant", "changes", "words"),
    [
        ("gptq", {"qzeros": integers((7, 9), 0x66666666)}, "not all 7 or all 8"),
        ("gptq", {"qzeros": integers((7, 9), 0x77777778)}, "not all 7 or all 8"),
        ("gptq", {"g_idx": integers((104,), 7)}, "outside 0 to 6"),
        ("gptq", {"g_idx": integers((104,), -1)}, "outside 0 to 6"),
        ("gptq", {"scales": None}, "lacks the tensor .*scales"),
        ("gptq", {"bias": torch.ones(72)}, "bias is not zero"),
        ("gptq_act_order", {"g_idx": None}, "lacks the tensor .*g_idx"),
        ("fp8", {"weight_scale_inv": None}, "stored as F8_E4M3"),
        ("fp8", {"weight_scale_inv": torch.ones(1, 1)}, r"config.json implies \[4, 4\]"),
        (None, {"weight_scale_inv": torch.ones(1, 1)}, "no such quantization_config"),
    ],
)
def test_a_wrong_quantised_tensor_is_named(tmp_path, quant, changes, words):
    edit(write_tiny(tmp_path, "qwen3", quant=quant), {f"{DOWN}.{key}": t for key, t in changes.items()})
    assert_refused(worker_spec(tmp_path), words)


def test_other_spellings_of_the_same_weights_change_nothing(tmp_path):
    expected = canary_of(worker_spec(write_tiny(tmp_path, "qwen3", quant="gptq")))
    zeros = {f"{DOWN}.qzeros": integers((7, 9), 0x77777777), f"{DOWN}.bias": torch.zeros(72)}
    edit(tmp_path, zeros | {f"{DOWN}.g_idx": None})
    assert canary_of(worker_spec(tmp_path)) == expected


def test_a_text_only_model_may_keep_the_nested_names(tmp_path):
    expected = canary_of(worker_spec(write_tiny(tmp_path, "qwen3_5", conditional=False)))
    tensors = {name: tensor.clone() for name, tensor in load_file(tmp_path / FILE).items()}
    save_file({n.replace("model.", "model.language_model."): t for n, t in tensors.items()}, tmp_path / FILE)
    assert canary_of(worker_spec(tmp_path)) == expected


@pytest.mark.parametrize("quant", [None, "fp8", "gptq", "gptq_act_order"])
def test_dummy_weights_need_no_file_and_repeat(tmp_path, quant):
    (write_tiny(tmp_path, "qwen3_5_moe", quant=quant, dtype="bfloat16") / FILE).unlink()
    first, second, oracle = (
        canary_of(worker_spec(tmp_path, kernels, load_format="dummy"))
        for kernels in ("cpu", "cpu", "reference")
    )
    assert first == second == pytest.approx(oracle, abs=1e-3)
    # Logits of unit spread are neither flat nor certain.
    assert 0.5 - math.log(worker_spec(tmp_path).model.vocab_size) < max(first) < -1


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("quant", [None, "fp8", "gptq"])
def test_loading_holds_the_forecast_and_peaks_within_one_shard_more(tmp_path, quant):
    config = json.loads((write_tiny(tmp_path, "qwen3_moe", dtype="bfloat16") / "config.json").read_text())
    config |= {"hidden_size": 1024, "moe_intermediate_size": 1024, "num_experts": 16}
    config["quantization_config"] = {"fp8": PUBLISHED_FP8, "gptq": PUBLISHED_GPTQ}.get(quant)
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / FILE).unlink()
    spec = worker_spec(tmp_path)
    drawn = dummy_checkpoint(spec.model)
    tensors = {
        name: torch.from_numpy(drawn.take(name, *tensor.shape).view()).view(getattr(torch, tensor.dtype))
        for tensor in manifest(spec.model)
        for name in tensor.names()
    }
    write_weights(tmp_path, tensors, shards=3)
    output = subprocess.check_output([sys.executable, "-c", MEASURE, msgspec.json.encode(spec).decode()])
    final, peak = map(int, output.split())
    assert final == pytest.approx(weight_bytes(spec.model), abs=10 << 20)
    assert peak <= final + max(path.stat().st_size for path in tmp_path.glob("*.safetensors"))
