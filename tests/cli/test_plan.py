import json
import shutil
from pathlib import Path

import pytest

from ninelives import StartupError
from ninelives.cli.main import make_parser
from tests.support.engines import open_engine
from tests.support.published import QWEN_FILES
from tests.support.tiny import write_tiny
from tests.support.tiny_vision import write_tiny_vision

GIB = 1 << 30


@pytest.fixture
def plan(capsys):
    def run(folder, *flags):
        arguments = make_parser().parse_args(["plan", str(folder), *map(str, flags)])
        assert arguments.run(arguments) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in flags else printed

    return run


@pytest.fixture
def bare(tmp_path):
    """Only the config.json of a hybrid. In fp32 a page is 9,216 bytes and a slot 44,832."""
    whole = write_tiny(tmp_path / "whole", "qwen3_5_moe", quant="fp8")
    (tmp_path / "bare").mkdir()
    return Path(shutil.copy(whole / "config.json", tmp_path / "bare")).parent


async def test_serving_does_what_the_plan_says(plan, bare):
    planned = plan(bare, "--kv-cache-memory-bytes", 400_000, "--json")
    rank = planned["per_rank"]
    assert (rank["state_bytes"], rank["kv_bytes"]) == (rank["state_slots"] * 44_832, rank["kv_pages"] * 9_216)
    assert 400_000 - 9_216 < rank["state_bytes"] + rank["kv_bytes"] <= 400_000
    async with open_engine(bare.parent / "whole", kv_cache_memory_bytes=400_000) as engine:
        status = engine.status()
        assert (status.pool.total, status.slots.total) == (rank["kv_pages"], rank["state_slots"])
        assert engine.max_model_len == planned["max_model_len"] < 512


def test_the_plan_names_kernels_and_each_default_that_moved(plan, bare):
    text = plan(bare, "--num-gpu-blocks-override", 8, "--num-state-slots", 3, "--port", 1)
    for line in ("fp8 matmul", "recurrence", "experts", "lowered to 129", "--max-num-seqs is lowered to 3"):
        assert line in text


def test_settings_that_cannot_work_are_refused_together_with_values_that_can(plan, bare):
    flags = ["--max-model-len", 500, "--kv-cache-memory-bytes", 200_000, "--num-state-slots", 2]
    with pytest.raises(StartupError) as raised:
        plan(bare, *flags, "--speculative-config", '{"method": "ngram"}')
    message = str(raised.value)
    assert "needs num_speculative_tokens" in message
    assert "lower --max-model-len to 177 or raise --kv-cache-memory-bytes to 384576" in message
    assert plan(bare, *flags, "--max-model-len", 177, "--json")["full_length_requests"] == 1
    assert plan(bare, *flags, "--kv-cache-memory-bytes", 384_576, "--json")["full_length_requests"] == 1


def test_default_slots_give_way_to_the_context_that_the_user_set(plan, bare):
    flags = ["--kv-cache-memory-bytes", 400_000, "--json"]
    default, given = plan(bare, *flags), plan(bare, *flags, "--max-model-len", 512)
    assert given["max_model_len"] == 512
    assert given["per_rank"]["state_slots"] < default["per_rank"]["state_slots"]


def test_a_device_too_small_for_the_weights_is_refused(plan, bare):
    with pytest.raises(StartupError, match=r"only 460\.8 MiB of memory is available"):
        plan(bare, "--device-memory", "512MiB")


@pytest.mark.skipif(not QWEN_FILES.exists(), reason="the published configs are not here")
def test_a_real_config_fills_its_share_of_the_device(plan, tmp_path):
    shutil.copy(QWEN_FILES / "Qwen3.5-27B.config.json", tmp_path / "config.json")
    planned = plan(tmp_path, "--device-memory", "80GiB", "--max-model-len", 131072, "--json")
    rank = planned["per_rank"]
    assert rank["kv_bytes"] == rank["kv_pages"] * 16 * 65_536
    assert rank["state_bytes"] == rank["state_slots"] * (150_994_944 + 2_949_120)
    parts = ("weight", "kv", "state", "standby", "tower_peak", "encodings")
    assert 70 * GIB < sum(rank[f"{part}_bytes"] for part in parts) < 72 * GIB
    alone = plan(tmp_path, "--device-memory", "80GiB", "--no-warm-spare", "--json")["per_rank"]
    assert rank["standby_bytes"] - alone["standby_bytes"] == GIB
    assert planned["full_length_requests"] == 1


def test_a_flag_that_does_nothing_here_gets_a_notice(plan, tiny):
    idle = {"--revision": "main", "--kv-cache-memory-bytes": "1G", "--num-state-slots": 5}
    flags = [f"{flag}={value}" for flag, value in idle.items()]
    notices = plan(tiny, *flags, "--num-gpu-blocks-override", 40, "--json")["notices"]
    assert [notice.split()[0] for notice in notices if "no effect" in notice] == list(idle)


@pytest.mark.parametrize(("size", "tokens"), [("24GiB", 2048), ("80GiB", 8192)])
def test_a_step_is_planned_for_the_device_that_was_named(plan, tmp_path, size, tokens):
    model = write_tiny(tmp_path, max_position_embeddings=16_384)
    planned = plan(model, "--kernels", "triton", "--device-memory", size, "--json")
    assert planned["max_num_batched_tokens"] == tokens


@pytest.fixture
def seeing(tmp_path):
    """In fp32 its tower's peak is over a GiB, as the largest picture has 16,384 tokens."""
    folder = write_tiny_vision(tmp_path, "qwen3_5", max_position_embeddings=1 << 20)
    for path in folder.glob("*processor_config.json"):
        path.unlink()
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"] |= {"hidden_size": 1024, "num_heads": 16, "patch_size": 16}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_the_pools_leave_room_for_a_tower_its_peak_and_its_encodings(plan, seeing):
    def planned(*flags):
        return plan(seeing, "--device-memory", "8GiB", "--max-num-seqs", 16, "--json", *flags)["per_rank"]

    seen, text = planned(), planned("--language-model-only")
    assert text == planned("--limit-mm-per-prompt", '{"image": 0, "video": 0}')
    assert seen["weight_bytes"] - text["weight_bytes"] == seen["tower_bytes"] > 0
    taken = sum(seen[f"{part}_bytes"] for part in ("tower", "tower_peak", "encodings"))
    assert text["kv_bytes"] - seen["kv_bytes"] == pytest.approx(taken, rel=0.01)
    smaller = planned(
        "--mm-processor-kwargs", '{"max_pixels": 262144}', "--limit-mm-per-prompt", '{"video": 0}'
    )
    assert 0 < 10 * smaller["tower_peak_bytes"] < seen["tower_peak_bytes"]
    assert "for spans of up to 16,384 tokens" in plan(seeing, "--device-memory", "8GiB")


def test_a_model_that_fits_only_without_its_tower_serves_text_unless_media_is_asked_for(plan, seeing):
    planned = plan(seeing, "--device-memory", "3GiB", "--json")
    assert planned["per_rank"]["tower_bytes"] == 0
    assert planned["notices"][0].startswith("Only text is served")
    with pytest.raises(StartupError, match=r"of memory is available.* With --language-model-only"):
        plan(seeing, "--device-memory", "3GiB", "--limit-mm-per-prompt", '{"image": 2}')
