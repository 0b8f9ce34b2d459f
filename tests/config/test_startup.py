"""Settings and files are resolved, or refused with a way out, before any weight loads."""

import subprocess
import sys

import pytest

from ninelives import Engine, StartupError, machine
from ninelives.config.declarations import read_settings
from ninelives.config.files import read_model
from ninelives.config.memory import GIB, Memory, machine_memory
from ninelives.config.pools import RESERVED_BYTES
from ninelives.config.resolve import STEP_TIMEOUT_VARIABLE, resolve
from ninelives.config.settings import EngineSettings
from ninelives.config.source import SMALL_FILES, Source
from ninelives.models.manifest import weight_bytes
from tests.support.engines import SMOL
from tests.support.tiny import write_tiny

PAGE_BYTES = 16 * 2 * 2 * 2 * 12 * 4  # tokens, key and value, layers, KV heads, head width, fp32


def resolved(folder, spare_bytes=GIB, **flags):
    spec, _ = read_model(folder)
    size = weight_bytes(spec) + RESERVED_BYTES + spare_bytes
    return resolve("tiny", folder, spec, read_settings(EngineSettings, flags), Memory(size, size))


def test_the_cache_is_sized_by_pages_then_bytes_then_memory(tiny):
    def pages(**flags):
        return resolved(tiny, **flags).capacity.num_pages

    assert pages(kv_cache_memory_bytes=41 * PAGE_BYTES - 1) == 40
    assert pages(kv_cache_memory_bytes=40 * PAGE_BYTES, dtype="half") == 80
    assert pages(kv_cache_memory_bytes=40 * PAGE_BYTES, num_gpu_blocks_override=33) == 33
    assert pages(spare_bytes=100 * PAGE_BYTES) == 50
    assert pages(spare_bytes=40 * PAGE_BYTES, max_model_len=512) == 32


def test_a_default_context_that_does_not_fit_is_lowered_with_a_notice(tiny):
    deployment = resolved(tiny, num_gpu_blocks_override=4)
    assert deployment.worker.max_length == 4 * 16 + 1
    assert "lowered to 65" in deployment.notices[0]
    assert resolved(tiny).notices == []


def test_the_way_out_that_a_refusal_offers_works(tiny):
    advice = f"lower --max-model-len to 65 or raise --kv-cache-memory-bytes to {7 * PAGE_BYTES}"
    with pytest.raises(StartupError, match=advice):
        resolved(tiny, max_model_len=100, kv_cache_memory_bytes=4 * PAGE_BYTES)
    assert resolved(tiny, max_model_len=65, kv_cache_memory_bytes=4 * PAGE_BYTES).notices == []
    assert resolved(tiny, max_model_len=100, kv_cache_memory_bytes=7 * PAGE_BYTES).notices == []


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"max_model_len": 513}, "2 to 512"),
        ({"max_model_len": 1}, "2 to 512"),
        ({"max_model_length": 5}, "did you mean max_model_len"),
        ({"kv_cache_memory_bytes": 1}, f"raise --kv-cache-memory-bytes to {PAGE_BYTES}"),
        ({"num_gpu_blocks_override": 2**31 - 1}, f"--num-gpu-blocks-override to {GIB // PAGE_BYTES}"),
        ({"speculative_config": {"method": "mtp"}, "max_model_len": 513}, "mtp.*2 to 512"),
        ({"dtype": "int8"}, "--dtype cannot be 'int8'"),
        ({"step_timeout": float("nan")}, "--step-timeout"),
    ],
    ids=str,
)
def test_settings_that_cannot_work_are_refused(tiny, flags, words):
    with pytest.raises(StartupError, match=words):
        resolved(tiny, **flags)


def test_the_step_timeout_flag_beats_vllms_variable(tiny, monkeypatch):
    monkeypatch.setenv(STEP_TIMEOUT_VARIABLE, "7")
    assert (resolved(tiny).step_timeout_s, resolved(tiny, step_timeout=9).step_timeout_s) == (7, 9)
    monkeypatch.setenv(STEP_TIMEOUT_VARIABLE, "soon")
    with pytest.raises(StartupError, match=STEP_TIMEOUT_VARIABLE):
        resolved(tiny)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", None),
        ("config.json", '{"architectures": '),
        ("tokenizer.json", None),
        ("tokenizer.json", '{"model": '),
        ("generation_config.json", "[]"),
        ("generation_config.json", '{"temperature": -1}'),
    ],
)
async def test_a_missing_or_damaged_file_is_named(tmp_path, name, content):
    path = write_tiny(tmp_path) / name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(StartupError, match=name):
        async with Engine.open(tmp_path):
            pass


async def test_a_limit_on_an_inner_control_group_is_told_before_any_process_starts(
    tiny, tmp_path, monkeypatch
):
    (tmp_path / "membership").write_text("0::/system.slice/unit")
    (tmp_path / "system.slice").mkdir()
    (tmp_path / "system.slice" / "memory.max").write_text(str(GIB // 2))
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(subprocess, "Popen", lambda *words, **options: pytest.fail(f"{words} started"))
    assert machine_memory().total_bytes == GIB // 2
    with pytest.raises(StartupError, match="raise the container's limit"):
        async with Engine.open(tiny):
            pass


async def test_a_path_that_is_not_a_folder_is_never_taken_for_a_hub_id(tiny):
    for path in (tiny / "absent", tiny / "config.json", tiny / ("long" * 100), "~no-such-user/model"):
        with pytest.raises(StartupError, match="is not a folder that you can read; give"):
            async with Engine.open(path):
                pass


def test_a_model_in_the_cache_shows_no_download_bar(capsys, monkeypatch):
    Source(SMOL).fetch(SMALL_FILES)
    capsys.readouterr()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert (Source(SMOL).fetch(SMALL_FILES) / "config.json").exists()
    assert capsys.readouterr().err == ""
