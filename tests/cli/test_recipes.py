"""Command lines of the kinds that vLLM's recipes give, through `ninelives plan` on the published configs."""

import json
import shlex
import shutil

import pytest

from ninelives import StartupError, startup
from ninelives.config.files import read_model
from ninelives.config.memory import Memory
from ninelives.models.manifest import weight_bytes
from tests.cli.test_plan import plan as run_plan  # noqa: F401 (a fixture)
from tests.support.engines import open_engine
from tests.support.published import FAMILY_FILES, QWEN_FILES
from tests.support.tiny import write_tiny
from tests.support.tiny_quant import PUBLISHED_FP8

# ruff: noqa: F811
TOOLS = "--enable-auto-tool-choice --tool-call-parser"
SPREAD = "--enable-expert-parallel --language-model-only --reasoning-parser qwen3 --enable-prefix-caching"
RECIPES = [
    ("gemma-4-26B-A4B", 80, "--max-model-len 32768 --limit-mm-per-prompt image=0,audio=0 --async-scheduling"),
    (
        "Gemma-4-31B-IT-NVFP4",
        80,
        f"-q modelopt --kv-cache-dtype fp8 {TOOLS} gemma4 --reasoning-parser gemma4",
    ),
    (
        "gpt-oss-20b",
        40,
        f"--kv-cache-dtype fp8 --max-cudagraph-capture-size 2048 --stream-interval 20 {TOOLS} openai",
    ),
    ("gpt-oss-120b", 80, "--gpu-memory-utilization 0.95 --max-num-batched-tokens 1024"),
    (
        "gpt-oss-120b",
        80,
        """--tensor_parallel_size 8 --max-model-len 131072 -cc '{"full_cuda_graph": true}'""",
    ),
    (
        "MiniMax-M2.7",
        140,
        f"-tp 4 {TOOLS} minimax_m2 --reasoning-parser minimax_m2_append_think --trust-remote-code",
    ),
    ("MiniMax-M2.7", 140, "--data-parallel-size 8 --enable-expert-parallel"),
    (
        "Llama-3.1-70B-Instruct-FP8",
        140,
        f"--kv-cache-dtype fp8 --no-enable-prefix-caching {TOOLS} llama3_json",
    ),
    ("Meta-Llama-3.1-8B", 24, "--quantization fp8 --attention-config.backend FLASHINFER"),
    ("Qwen3.6-27B-NVFP4", 80, """-q modelopt --reasoning-parser qwen3 -sc '{"method": "mtp"}'"""),
    ("Qwen3.6-35B-A3B-NVFP4", 80, "--kv-cache-dtype fp8 --moe-backend marlin --max-model-len 262144"),
]


@pytest.fixture
def plan(run_plan):
    return lambda *arguments: run_plan(*arguments, "--json")


def published(folder, name):
    for path in FAMILY_FILES.glob(f"{name}.*.json"):
        shutil.copy(path, folder / path.name.removeprefix(f"{name}."))
    return folder


@pytest.mark.skipif(not FAMILY_FILES.is_dir(), reason="the published configs are not beside the project")
@pytest.mark.parametrize(("name", "gibibytes", "flags"), RECIPES)
def test_a_recipe_plans(tmp_path, plan, name, gibibytes, flags):
    found = plan(published(tmp_path, name), "--device-memory", f"{gibibytes}GiB", *shlex.split(flags))
    assert (found["dtype"], found["full_length_requests"] >= 1) == ("bfloat16", True)
    assert not [notice for notice in found["notices"] if "unknown" in notice]


@pytest.mark.skipif(not QWEN_FILES.is_dir(), reason="the published configs are not beside the project")
def test_the_397b_runs_as_one_group_over_the_replicas_gpus(tmp_path, plan):
    config = json.loads((QWEN_FILES / "Qwen3.5-397B-A17B.config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": PUBLISHED_FP8}))
    found = plan(tmp_path, "--device-memory", "140GiB", "-dp", 8, *SPREAD.split())
    assert (found["replicas"], found["ranks"], found["expert_parallel"]) == (1, 8, True)


@pytest.fixture
def large_experts(tmp_path):
    """Only a config.json, of 6.4 GiB of experts."""
    path = write_tiny(tmp_path, "qwen3_moe") / "config.json"
    sizes = {"num_attention_heads": 8, "num_key_value_heads": 4, "hidden_size": 1024, "num_hidden_layers": 2}
    path.write_text(
        json.dumps(json.loads(path.read_text()) | sizes | {"num_experts": 256, "moe_intermediate_size": 1024})
    )
    return tmp_path


def test_replicas_become_one_group_only_where_they_do_not_fit(large_experts, plan):
    def shape(memory, *flags):
        found = plan(large_experts, "--device-memory", memory, "-dp", 2, "-tp", 2, *flags)
        return found["replicas"], found["ranks"], any("do not fit" in notice for notice in found["notices"])

    assert shape("24GiB", "-ep") == (2, 2, False)
    assert shape("5GiB", "-ep") == (1, 4, True)
    with pytest.raises(StartupError, match=r"^The weights take"):
        shape("5GiB")
    with pytest.raises(StartupError, match=r"Neither 2 replicas nor one of 4 ranks.*The weights take"):
        shape("3GiB", "-ep")


@pytest.mark.slow
async def test_the_workers_are_launched_again_as_one_group(tmp_path, monkeypatch):
    folder = write_tiny(tmp_path, "glm4_moe")
    size = weight_bytes(read_model(folder)[0])
    memory = Memory(size, size, is_dedicated=True, reserved_bytes=0, outlives=False)
    monkeypatch.setattr(startup, "expected_memory", lambda settings: memory)
    flags = {"data_parallel_size": 2, "enable_expert_parallel": True}
    async with open_engine(folder, kernels="reference", **flags) as engine:
        assert (await engine.generate("Once", max_tokens=3, ignore_eos=True)).finish_reason == "length"
        assert [(worker.replica, worker.rank) for worker in engine.status().workers] == [(0, 0), (0, 1)]


def test_mistral_s_own_formats_and_an_unbuilt_draft_head_get_notices(tmp_path, plan):
    flags = "--tokenizer_mode mistral --config_format mistral --load_format mistral"
    assert len(plan(write_tiny(tmp_path / "mistral", "ministral3"), *flags.split())["notices"]) == 3
    found = plan(write_tiny(tmp_path / "glm", "glm4_moe"), "--speculative-config.method", "mtp")
    assert found["speculation"] is None
    assert any("without drafts" in notice for notice in found["notices"])
