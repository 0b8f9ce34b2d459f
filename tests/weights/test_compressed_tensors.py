"""Checkpoints that the compressed-tensors package wrote, against transformers on that package's values."""

import pytest
from safetensors.torch import load_file

from ninelives.models.manifest import manifest
from tests.gpu.worker.driving import BACKENDS, Host, Request, random_tokens, worker_spec
from tests.models.test_parity import largest_error
from tests.support.tiny import write_tiny
from tests.weights.test_loading import FILE

PRESETS = {
    "FP8": "fp8", "FP8_DYNAMIC": "fp8", "FP8_BLOCK": "fp8", "W8A8": "int8", "W8A16": "int8", "W4A16": "int4",
    "W4A16_ASYM": "int4", "W4AFP8": "int8", "NVFP4": "nvfp4", "NVFP4A16": "nvfp4", "MXFP4A16": "mxfp4",
}  # fmt: skip
MIXED = {"W4A16": ["Linear"], "NVFP4": ["re:.*mlp"], "FP8": ["model.layers.1.mlp.up_proj"]}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Every matrix has several groups of 128, and some have a ragged block of outputs."""
    sizes = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 8, "num_key_value_heads": 2}
    return write_tiny(tmp_path_factory.mktemp("plain"), **sizes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "presets", [*({name: ["Linear"]} for name in PRESETS), MIXED], ids=lambda presets: "+".join(presets)
)
def test_it_matches_transformers_and_the_forecast(source, tmp_path, presets):
    from tests.support.compressing import compress  # its imports take seconds

    folder, twin, requests = tmp_path / "compressed", tmp_path / "twin", []
    compress(source, folder, twin, presets)
    model = worker_spec(folder).model
    assert {tensor.code_type for tensor in manifest(model)} == {None, *map(PRESETS.get, presets)}
    stored = {name: tensor.shape for name, tensor in load_file(folder / FILE).items()}
    assert {tensor.name: tensor.shape for tensor in manifest(model)} == stored
    for kernels in BACKENDS:
        requests.append(Request(random_tokens(30)))
        Host(folder, kernels).generate(requests[-1:], 2)
    assert largest_error(twin, requests) < 1e-3 < largest_error(source, requests)
