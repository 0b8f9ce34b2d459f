"""A format whose codes the kernels know takes one module: `made_up_format.py` is dropped in and served."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ninelives
from ninelives.config.files import read_model
from ninelives.errors import InvariantError
from ninelives.kernels import open_kernels
from ninelives.models.manifest import manifest
from ninelives.selfcheck.checks import check
from ninelives.specs.sharding import Cut
from ninelives.weights import formats
from ninelives.weights.checkpoint import Checkpoint
from ninelives.weights.slices import slice_of
from ninelives.weights.stored import Stored
from tests.gpu.worker.driving import BACKENDS, Host, Request, oracle_logprobs, random_tokens, worker_spec
from tests.models.test_parity import largest_error
from tests.support.tiny import write_tiny
from tests.weights.test_loading import FILE, edit

MODULE, GROUP = Path(__file__).with_name("made_up_format.py"), 16
DOWN = "model.layers.0.mlp.down_proj"
SERVE = """
import asyncio, json, sys, ninelives
async def main():
    flags = {"tensor_parallel_size": 2, "dtype": "float32", "warm_spare": False}
    async with ninelives.Engine.open(sys.argv[1], **flags) as engine:
        result = await engine.generate(json.loads(sys.argv[2]), max_tokens=3, logprobs=0, ignore_eos=True)
        print(json.dumps([(one.token_id, one.logprob) for one in result.logprobs]))
asyncio.run(main())
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A checkpoint in the format, and a plain one with the same values. Only torch has written them."""
    sizes = {"head_dim": 16, "num_attention_heads": 4, "mlp_only_layers": [0], "intermediate_size": 104}
    packed, plain = (
        write_tiny(tmp_path_factory.mktemp(name), "qwen3_moe", experts="published", **sizes)
        for name in ("packed", "plain")
    )
    stored, rounded = {}, {}
    for name, weight in load_file(plain / FILE).items():
        if name.endswith("_proj.weight"):
            steps = torch.stack([part.abs().amax(1) / 7 for part in weight.split(GROUP, 1)], 1)
            each = steps.repeat_interleave(GROUP, 1)[:, : weight.shape[1]]
            codes, module = (weight / each).round().long(), name.removesuffix(".weight")
            words = sum((codes[place::8] + 8) << 4 * place for place in range(8)).int().T.contiguous()
            stored |= {name: None, f"{module}.nibbles": words, f"{module}.steps": steps}
            rounded[name] = codes * each
    edit(packed, stored)
    edit(plain, rounded)
    config = json.loads((packed / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "made-up", "group": GROUP}
    (packed / "config.json").write_text(json.dumps(config))
    return packed, plain


@pytest.fixture
def dropped_in(tmp_path, monkeypatch):
    shutil.copy(MODULE, tmp_path / "made_up.py")
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(tmp_path)])
    formats._formats.cache_clear()
    yield
    formats._formats.cache_clear()
    sys.modules.pop(f"{formats.__name__}.made_up", None)


def take_down(folder):
    quant = read_model(folder)[0].quant
    return formats.take_weight(Checkpoint.open(folder), quant, DOWN, (72, 104), has_bias=False)


def test_without_its_module_it_is_refused(models):
    with pytest.raises(ninelives.StartupError, match="made-up is not supported; use bf16, AWQ"):
        read_model(models[0])


@pytest.mark.parametrize("kernels", BACKENDS)
def test_it_matches_transformers(models, dropped_in, kernels):
    request = Request(random_tokens(30))
    Host(models[0], kernels).generate([request], 3)
    assert largest_error(models[1], [request]) < 1e-3


def test_its_forecast_names_the_stored_tensors_and_its_dummy_weights_pass_the_self_check(models, dropped_in):
    spec = worker_spec(models[0], ranks=2)
    forecast = {name: tensor.shape for tensor in manifest(spec.model) for name in tensor.names()}
    assert forecast == {name: tensor.shape for name, tensor in load_file(models[0] / FILE).items()}
    for operation in ("int4 matmul", "experts"):
        check(operation, spec, open_kernels("cpu"), open_kernels("reference"))


def test_a_slice_is_cut_unread_and_has_the_values_of_the_whole(models, dropped_in, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Stored, "read", lambda *_: pytest.fail("a tensor was read"))
        weight = slice_of(take_down(models[0]), Cut(13, 50, 72, 1), Cut(24, 104, 104, 24))
    kernels = open_kernels("cpu")
    values = kernels.download(kernels.linear([weight], [])(kernels.upload(np.eye(80, dtype=np.float32))))
    expected = load_file(models[1] / FILE)[f"{DOWN}.weight"][13:50, 24:]
    np.testing.assert_allclose(values.T, expected, rtol=1e-5, atol=1e-6)


def test_a_format_s_slip_never_reaches_the_kernels(models, dropped_in):
    weight = take_down(models[0])
    with pytest.raises(InvariantError, match=r"scales of .* are float32 \[72, 7\], and not .* \[7, 72\]"):
        replace(weight, scales=weight.scales.transposed())
    with pytest.raises(InvariantError, match="groups of 12"):
        replace(weight, group_size=12)
    with pytest.raises(InvariantError, match="computed int32 matrix came as float64"):
        weight.codes.computed((2, 2), "int32", lambda rows, columns: np.ones((2, 2))).view()


@pytest.mark.slow
def test_an_engine_serves_it_on_two_ranks_from_a_package_with_that_one_file_more(models, tmp_path):
    package = shutil.copytree(Path(ninelives.__file__).parent, tmp_path / "ninelives")
    shutil.copy(MODULE, package / "weights" / "formats" / "made_up.py")
    prompt = random_tokens(20)
    command = [sys.executable, "-P", "-c", SERVE, models[0], json.dumps(prompt)]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, timeout=300)
    tokens, logprobs = zip(*json.loads(output.splitlines()[-1]), strict=True)
    (expected,) = oracle_logprobs(models[1], [[*prompt, *tokens]])
    assert logprobs == pytest.approx(expected[range(19, 22), tokens].tolist(), abs=1e-3)
