"""`--quantization int8`, against transformers on weights that torch has rounded by the same rule."""

from pathlib import Path

import pytest
from safetensors.torch import load_file

from ninelives import StartupError
from ninelives.config.files import read_model
from ninelives.config.memory import GIB, Memory
from ninelives.config.resolve import resolve
from ninelives.config.settings import EngineSettings
from tests.gpu.worker.driving import Host, Request, load, random_tokens
from tests.models.test_parity import largest_error
from tests.support.tiny import write_tiny
from tests.weights.test_loading import FILE, edit

SPARED = ("gate.weight", "in_proj_a.weight", "in_proj_b.weight", "conv1d.weight")


def deploy(folder, **flags):
    settings = EngineSettings(**{"kernels": "cpu"} | flags)
    return resolve("m", Path(folder), read_model(folder, settings)[0], settings, Memory(8 * GIB, 8 * GIB))


def rounded(weight):
    scales = weight.abs().amax(-1, keepdim=True) / 127
    return (weight / scales).round() * scales


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_5_moe"])
def test_every_matrix_but_routers_and_gates_is_rounded(tmp_path, kind):
    folder = write_tiny(tmp_path, kind)
    plain, narrow = deploy(folder), deploy(folder, quantization="int8")
    assert 0.25 < narrow.sizes.weight_bytes / plain.sizes.weight_bytes < 0.32
    host, request = Host(folder), Request(random_tokens(30))
    host.runner = load(narrow.worker)
    host.generate([request], 3)
    assert largest_error(folder, [request]) > 1e-3
    tensors = load_file(folder / FILE)
    edit(
        folder, {name: rounded(x) for name, x in tensors.items() if x.ndim > 1 and not name.endswith(SPARED)}
    )
    assert largest_error(folder, [request]) < 1e-3


def test_other_kernels_and_quantised_checkpoints_are_refused(tmp_path, tiny):
    with pytest.raises(StartupError, match="int8 needs the cpu kernels, and not reference"):
        deploy(tiny, quantization="int8", kernels="reference")
    with pytest.raises(StartupError, match="is int8, but the checkpoint is fp8"):
        deploy(write_tiny(tmp_path, "qwen3", quant="fp8"), quantization="int8")
