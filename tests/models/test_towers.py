"""The vision towers alone, against transformers in fp32."""

import functools
import sys

import numpy as np
import pytest

from ninelives.gpu.worker.loading import load_model
from ninelives.kernels import open_kernels
from tests.gpu.worker.driving import BACKENDS, worker_spec
from tests.support.tiny_vision import KINDS, draw_pixels, write_tiny_vision
from tests.support.vision_oracle import VisionOracle


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return functools.cache(lambda kind: write_tiny_vision(tmp_path_factory.mktemp(kind), kind))


def load_tower(folder, kernels="cpu", **changes):
    spec = worker_spec(folder, kernels, **changes)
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
