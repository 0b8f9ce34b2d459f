"""The vision towers alone, against transformers in fp32."""

import functools
import json
import sys

import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.torch import load_file

from ninelives import StartupError
from ninelives.config.files import file_notices, read_model
from ninelives.config.settings import EngineSettings
from ninelives.gpu.worker.loading import load_model
from ninelives.kernels import open_kernels
from ninelives.models import tower as loop
from ninelives.models.manifest import manifest
from tests.gpu.worker.driving import BACKENDS, worker_spec
from tests.support.tiny import write_weights
from tests.support.tiny_vision import KINDS, TOWER_PREFIXES, draw_pixels, write_tiny_vision
from tests.support.vision_oracle import VisionOracle


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return functools.cache(lambda kind: write_tiny_vision(tmp_path_factory.mktemp(kind), kind))


def load_tower(folder, kernels="cpu", load_format="safetensors", **changes):
    """`changes` are to the model's spec."""
    spec = worker_spec(folder, kernels, load_format=load_format)
    spec = replace(spec, model=replace(spec.model, **changes))
    return load_model(spec, open_kernels(kernels), lambda done, total: None, sys.maxsize).tower


def encode(tower, pixels, piece_flops=float("inf")):
    """Return the outputs, and the shares that were yielded."""
    pieces, shares = tower.encode(pixels, piece_flops), []
    while True:
        with tower.kernels.guard():
            try:
                shares.append(next(pieces))
            except StopIteration as end:
                return [tower.kernels.download(one) for one in end.value], shares


def check_encodings(tower, oracle, pixels, piece_flops):
    outputs, _ = encode(tower, pixels, piece_flops)
    for ours, theirs in zip(outputs, oracle.encodings(pixels), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("kernels", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_tower_matches_transformers_whole_and_in_pieces(tiny, kind, kernels):
    tower, oracle = load_tower(tiny(kind), kernels), VisionOracle(tiny(kind))
    size, frames = tower.vision.token_size, tower.vision.frames_per_patch
    for height, width, count in [(4, 4, 1)] if kind == "smolvlm" else [(1, 1, 1), (7, 9, 1), (5, 2, frames)]:
        for piece_flops in (1, float("inf")):
            check_encodings(tower, oracle, draw_pixels(0, height * size, width * size, count), piece_flops)


def test_a_large_picture_yields_inside_each_layer_and_gives_the_same_bits(tiny, monkeypatch):
    tower, pixels = load_tower(tiny("qwen3_vl")), draw_pixels(0, 160, 200)
    whole, shares = encode(tower, pixels)
    assert shares == []
    monkeypatch.setattr(loop, "KEPT_QKV_PATCHES", 700)  # of its 2,000
    pieces, shares = encode(tower, pixels, tower.vision.flops(500) / 50)
    steps = np.diff([0, *shares, 1])
    assert 0 < steps.min() < steps.max() <= 1 / 50
    np.testing.assert_array_equal(pieces, whole)


def test_a_tile_of_no_whole_tokens_takes_transformers_positions(tmp_path):
    """As in the larger SmolVLMs: 27 patches a side, whose places in the table depend on fp32's rounding."""
    folder = write_tiny_vision(tmp_path, "smolvlm", tower={"image_size": 110})
    change_config(
        folder, scale_factor=1, architectures=["SmolVLMForConditionalGeneration"], model_type="smolvlm"
    )
    tensors = load_file(folder / "model.safetensors")
    connector = "model.connector.modality_projection.proj.weight"
    write_weights(folder, tensors | {connector: tensors[connector][:, :40].contiguous()}, 1)
    check_encodings(load_tower(folder), VisionOracle(folder), draw_pixels(0, 110, 110), float("inf"))


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("kind", KINDS)
def test_the_manifest_lists_a_tiny_checkpoint_and_its_dummy_weights_stay_finite(tiny, kind):
    spec, _ = read_model(tiny(kind))
    stored = {name: tuple(one.shape) for name, one in load_file(tiny(kind) / "model.safetensors").items()}
    assert {name: one.shape for one in manifest(spec) for name in one.names()} == stored
    assert file_notices(tiny(kind), spec, EngineSettings()) == []
    side = 4 * spec.vision.token_size
    outputs, _ = encode(load_tower(tiny(kind), load_format="dummy"), draw_pixels(0, side, side))
    assert np.isfinite(outputs).all()


@pytest.mark.parametrize("load_as", ["int8", "fp8"])
def test_quantising_at_load_leaves_a_tower_exact(tiny, load_as):
    folder, pixels = tiny("qwen3_vl"), draw_pixels(0, 32, 32)
    plain, narrow = (encode(load_tower(folder, load_as=one), pixels)[0] for one in (None, load_as))
    np.testing.assert_array_equal(narrow, plain)


@pytest.mark.parametrize("kind", ["smolvlm", "qwen3_5", "gemma4"])
def test_text_alone_needs_no_tower_and_a_missing_one_names_the_flag(tmp_path, kind):
    folder = write_tiny_vision(tmp_path, kind)
    assert read_model(folder, EngineSettings(language_model_only=True))[0].vision is None
    assert load_tower(folder, vision=None) is None
    tensors = load_file(folder / "model.safetensors")
    write_weights(
        folder, {name: one for name, one in tensors.items() if not name.startswith(TOWER_PREFIXES)}, 1
    )
    assert load_tower(folder, vision=None) is None
    with pytest.raises(StartupError, match=r"describes a vision tower, but .* --language-model-only"):
        load_tower(folder)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden_act": "quick_gelu"}, "activation is quick_gelu"),
        ({"num_heads": 8}, "a head is 6 wide"),
        ({"num_heads": 0}, "not supported"),
        ({"in_channels": 1}, "1 channels"),
        ({"deepstack_visual_indexes": [1, 7]}, "must name its blocks"),
    ],
)
def test_a_tower_that_is_not_served_is_refused_unless_it_is_left_out(tiny, change, words):
    settings = EngineSettings(hf_overrides={"vision_config": change})
    with pytest.raises(StartupError, match=f"{words}.*--language-model-only"):
        read_model(tiny("qwen3_vl"), settings)
    assert read_model(tiny("qwen3_vl"), replace(settings, language_model_only=True))[0].vision is None
