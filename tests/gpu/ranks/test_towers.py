"""Vision models on real gloo ranks, against transformers in fp32."""

import pytest

from ninelives.config.files import read_model
from ninelives.specs.sharding import share_out
from tests.gpu.ranks.grouping import open_ranks
from tests.models.test_vision import largest_error, serve_pictures, write_quantised
from tests.support.tiny_vision import write_tiny_vision

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks():
    with open_ranks(2) as group:
        yield group


@pytest.mark.parametrize(
    ("kind", "tower", "own_heads"),
    [
        ("smolvlm", {}, 2),
        ("qwen3_5", {"num_heads": 3}, 3),
        ("qwen3_vl_moe", {}, 2),
        ("gemma4", {}, 2),
        ("gemma4_e2b", {}, 2),
    ],
)
def test_a_tower_is_cut_where_its_heads_divide_and_else_copied(tmp_path, ranks, kind, tower, own_heads):
    folder = write_tiny_vision(tmp_path, kind, tower=tower)
    spec, _ = read_model(folder)
    assert [share.narrow(spec).vision.num_heads for share in share_out(spec, 2)] == [own_heads] * 2
    assert largest_error(folder, serve_pictures(ranks.host(folder), folder)) < 1e-3


def test_a_quantised_tower_is_cut_too(tmp_path, ranks):
    folder, twin = write_quantised(tmp_path, "qwen3_vl", "gptq_asym", r".*(attn\.qkv|attn\.proj|linear_fc\d)")
    assert largest_error(twin, serve_pictures(ranks.host(folder), folder)) < 1e-3
