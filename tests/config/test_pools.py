"""The resolver on a hybrid with Qwen3.5-0.8B's proportions: a state weighs as much as 100 pages."""

import itertools
import re
from pathlib import Path

import pytest

from ninelives import StartupError
from ninelives.config.files import read_model
from ninelives.config.memory import GIB, Memory
from ninelives.config.resolve import resolve
from ninelives.config.settings import EngineSettings
from tests.support.tiny import write_tiny


@pytest.fixture(scope="module")
def deploy(tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("hybrid"), "qwen3_5", max_position_embeddings=262144)
    config = (folder / "config.json").read_text()
    for key, value in {"head_dim": 768, "linear_key_head_dim": 620, "linear_value_head_dim": 620}.items():
        config = re.sub(rf'"{key}": \d+', f'"{key}": {value}', config)
    (folder / "config.json").write_text(config)
    spec, _ = read_model(folder)
    return lambda **flags: resolve("m", Path(), spec, EngineSettings(**flags), Memory(20 * GIB, 20 * GIB))


def test_one_flag_grows_the_cache_and_starves_nothing_else(deploy):
    for count in (220, 255, 256, 257, 512):
        deployment = deploy(max_num_seqs=count)
        assert (deployment.max_running, deployment.worker.max_length) == (count, 262144)
        assert deployment.notices == []
    assert deploy(num_gpu_blocks_override=30000).capacity.num_slots == deploy().capacity.num_slots


def test_a_hybrid_refuses_pages_too_large_for_its_snapshots(deploy):
    with pytest.raises(StartupError, match="--block-size to 64"):
        deploy(block_size=128)
    assert deploy(block_size=128, enable_prefix_caching=False).capacity.page_size == 128


def test_what_the_user_set_is_met_or_refused_and_all_advice_works(deploy):
    choices = {
        "max_model_len": [None, 4096, 262144],
        "max_num_seqs": [None, 16, 1000, 5000],
        "kv_cache_memory_bytes": [None, 1000, GIB, 10 * GIB],
        "num_gpu_blocks_override": [None, 20000, 10**6],
    }
    followed = 0
    for values in itertools.product(*choices.values()):
        flags = dict(zip(choices, values, strict=True))
        try:
            deployment = deploy(**flags)
        except StartupError as error:
            for name, value in re.findall(r"--([\w-]+) to (\d+)", str(error)):
                deploy(**flags | {name.replace("-", "_"): int(value)})
                followed += 1
        else:
            capacity = deployment.capacity
            assert flags["max_model_len"] in (None, deployment.worker.max_length)
            assert flags["max_num_seqs"] in (None, deployment.max_running)
            assert flags["num_gpu_blocks_override"] in (None, capacity.num_pages)
            assert deployment.sizes.cache_bytes(capacity.num_pages, capacity.num_slots) < 19 * GIB
    assert followed > 50
