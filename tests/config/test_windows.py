"""How the resolver shares memory between pages and window pages, on the attention of real models."""

import itertools
import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from ninelives import StartupError
from ninelives.cli.plan import describe, render
from ninelives.config.files import read_model
from ninelives.config.memory import GIB, Memory
from ninelives.config.resolve import resolve
from ninelives.config.settings import EngineSettings
from ninelives.specs.model import AttentionSpec, RecurrentSpec
from tests.support.tiny import write_tiny
from tests.support.tiny_vision import write_tiny_vision


def attention(layers, period, window, kv_heads, head_dim, full_kv_heads, full_head_dim):
    """Every `period`-th layer attends to the whole log."""
    full = AttentionSpec(
        layers=tuple(range(period - 1, layers, period)),
        num_heads=32,
        num_kv_heads=full_kv_heads,
        head_dim=full_head_dim,
    )
    heads = {"num_heads": 32, "num_kv_heads": kv_heads, "head_dim": head_dim}
    return heads | {"num_layers": layers, "window": window, "other_attention": (full,) if full.layers else ()}


SHAPES = {
    "gemma": attention(60, 6, 1024, 16, 256, 4, 512),
    "gpt-oss": attention(36, 2, 128, 8, 64, 8, 64),
    "mistral": attention(32, 99, 4096, 8, 128, 8, 128),
    "hybrid": attention(8, 2, 1000, 8, 128, 8, 128)
    | {"recurrent": RecurrentSpec(layers=(0,), key_dim=10**6)},
}
MEMORY = Memory(16 * GIB, 16 * GIB, is_dedicated=True)


@pytest.fixture(scope="module")
def deploy(tmp_path_factory):
    tiny, _ = read_model(write_tiny(tmp_path_factory.mktemp("model"), "qwen3", dtype="bfloat16"))

    def deploy(shape, **flags):
        spec = replace(tiny, max_length=131072, **SHAPES[shape])
        return resolve("m", Path(), spec, EngineSettings(**flags), MEMORY)

    return deploy


def test_memory_that_would_hold_one_log_of_gemma_whole_holds_several(deploy):
    deployment = deploy("gemma", max_model_len=8192)
    whole_bytes = 8192 * deployment.worker.model.kv_bytes_per_token("bfloat16")
    assert deployment.worker.kv_bytes == deployment.sizes.pool_bytes(deployment.capacity) < 2 * whole_bytes
    assert deployment.capacity.requests_of(8192) >= 5
    assert deployment.capacity.requests_of(1024) == 9  # ten windows, less the room for chunks


def test_a_small_window_takes_little_and_serves_a_full_batch(deploy):
    deployment = deploy("gpt-oss")
    capacity = deployment.capacity
    assert deployment.worker.max_length == 131072
    assert capacity.requests_of(512) >= 256
    assert capacity.num_window_pages < capacity.num_pages / 3
    text = render(describe(deployment, MEMORY))
    assert f"{capacity.num_window_pages:,} pages of 16 tokens, for a window of 128" in text
    assert re.search(r"past the window +256 at once", text)


def test_with_only_windows_the_context_does_not_depend_on_the_memory(deploy):
    deployment = deploy("mistral", num_gpu_blocks_override=257)
    assert (deployment.worker.max_length, deployment.notices) == (131072, [])
    rank = describe(deployment, MEMORY)["per_rank"]
    assert (rank["kv_pages"], rank["kv_bytes"], rank["window_pages"]) == (0, 0, 257)
    assert deploy("mistral", num_gpu_blocks_override=256).worker.max_length == 4097
    with pytest.raises(StartupError, match="need 257 KV pages and the cache has 256"):
        deploy("mistral", num_gpu_blocks_override=256, max_model_len=9000)


def test_a_window_as_long_as_the_context_has_no_pool(deploy):
    deployment = deploy("gemma", max_model_len=1024)
    assert deployment.capacity.window == deployment.worker.num_window_pages == 0
    assert deployment.worker.kv_bytes == deployment.sizes.pool_bytes(deployment.capacity)


@pytest.mark.parametrize("shape", SHAPES)
def test_what_the_user_set_is_met_or_refused_and_all_advice_works(deploy, shape):
    choices = {
        "max_model_len": [None, 600, 131072],
        "kv_cache_memory_bytes": [None, GIB // 8, 2 * GIB],
        "num_gpu_blocks_override": [None, 40, 9000, 10**6],
        "block_size": [1, 48],
    }
    followed = 0
    for values in itertools.product(*choices.values()):
        flags = dict(zip(choices, values, strict=True))
        try:
            deployment = deploy(shape, **flags)
        except StartupError as error:
            for name, value in re.findall(r"--([\w-]+) to (\d+)", str(error)):
                deploy(shape, **flags | {name.replace("-", "_"): int(value)})
                followed += 1
            continue
        capacity, override = deployment.capacity, flags["num_gpu_blocks_override"]
        assert flags["max_model_len"] in (None, deployment.worker.max_length)
        assert capacity.requests_of(deployment.worker.max_length) >= 1
        assert override in (None, capacity.full_pages or capacity.num_window_pages)
        limit = (None if override else flags["kv_cache_memory_bytes"]) or 14 * GIB
        assert deployment.sizes.pool_bytes(capacity) <= limit
    assert followed > 10


def test_a_window_pool_holds_a_span_that_cannot_be_cut_or_names_the_fix(tmp_path):
    spec, _ = read_model(write_tiny_vision(tmp_path, "gemma4"))
    spec = replace(spec, other_attention=())  # so that the override sets the window pool
    flags = {"block_size": 4, "max_model_len": 400, "max_num_batched_tokens": 8}

    def deploy(pages):
        return resolve("m", tmp_path, spec, EngineSettings(num_gpu_blocks_override=pages, **flags), MEMORY)

    assert deploy(6 + 18).worker.max_batch_tokens == 8 + 70
    with pytest.raises(StartupError, match="need 24 KV pages and the cache has 23; lower --max-model-len"):
        deploy(6 + 17)
