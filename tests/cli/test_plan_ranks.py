"""`plan` on several ranks: what each holds, what was done to make it fit, and what is refused."""

import json
import re

import pytest

from ninelives import StartupError
from ninelives.config.files import read_model
from ninelives.config.memory import GIB, Memory
from ninelives.config.resolve import resolve
from ninelives.config.settings import EngineSettings
from tests.cli.test_plan import plan  # noqa: F401 (a fixture)
from tests.incidents import lines
from tests.models.test_manifest import FORMATS, needs_real
from tests.support.published import QWEN_FILES
from tests.support.tiny import write_tiny

# ruff: noqa: F811
QWEN3_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "checkpoint_format": "gptq"}
SIZES_THAT_WORK = {
    "Qwen3-0.6B": [*range(1, 9), 16],
    "Qwen3-8B": [*range(1, 9), 16],
    "Qwen3-32B": [*range(1, 9), 16],
    "Qwen3-32B-FP8": [*range(1, 9), 16],
    "Qwen3-30B-A3B": [1, 2, 3, 4, 8, 16],
    "Qwen3-30B-A3B-FP8": [1, 2, 3, 4, 8, 16],
    "Qwen3.5-0.8B": [1, 2, 4, 8],
    "Qwen3.5-27B": [1, 2, 3, 4, 8, 12],
    "Qwen3.5-35B-A3B": [1, 2, 4, 8, 16],
    "Qwen3.5-122B-A10B": [1, 2, 4, 8, 16],
    "Qwen3.5-397B-A17B": [1, 2, 4, 8, 16],
}


def real(folder, name, quantisation=None):
    config = json.loads((QWEN_FILES / f"{name}.config.json").read_text())
    config |= {"quantization_config": quantisation} if quantisation else {}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture
def config_folder(tmp_path):
    """Only a config.json, with the heads and the experts' width of Qwen3-30B-A3B."""

    def write(quantisation=None, **changes):
        config = json.loads((write_tiny(tmp_path, "qwen3_moe") / "config.json").read_text())
        config |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "hidden_size": 256}
        config |= {"num_experts": 16, "moe_intermediate_size": 768, "quantization_config": quantisation}
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        return tmp_path

    return write


@pytest.mark.parametrize("quantisation", [FORMATS["fp8"], QWEN3_GPTQ])
@pytest.mark.parametrize(
    ("flags", "experts"),
    [
        (["-tp", 2], "width 384 of 768"),
        (["-tp", 4], "width 192 of 768; scales refined from groups of 128 to 64"),
        (["-tp", 8], "width 96 of 768; scales refined from groups of 128 to 32"),
        (["-tp", 8, "--enable-expert-parallel"], "split by expert: 2 of 16"),
        (["-tp", 16], "split by expert: 1 of 16"),
    ],
)
def test_the_plan_says_how_an_awkward_width_is_served(plan, config_folder, quantisation, flags, experts):
    planned = plan(config_folder(quantisation), *flags, "--device-memory", "80GiB", "--json")
    assert planned["shares"]["experts"] == experts
    assert any("holds whole experts" in notice for notice in planned["notices"]) == (16 in flags)


@pytest.mark.parametrize(
    ("flags", "ending"),
    [
        ([], "int4 in integer products"),
        (["-tp", 2], "int4 in integer products, but widened where the ranks split the inputs"),
        (["--dtype", "float32"], "int4 widened in the kernel"),
    ],
)
def test_the_plan_says_how_the_cpu_multiplies_weights_in_act_order(plan, config_folder, flags, ending):
    folder = config_folder(QWEN3_GPTQ | {"desc_act": True}, dtype="bfloat16")
    planned = plan(folder, *flags, "--kernels", "cpu", "--max-model-len", 512, "--json")
    assert planned["kernels"]["int4 matmul"].endswith(ending)


def test_the_plan_shows_ranks_replicas_and_drafts(plan, config_folder):
    drafts = '{"method": "ngram", "num_speculative_tokens": 4}'
    text = plan(
        config_folder(), "-tp", 8, "-dp", 2, "--speculative-config", drafts, "--device-memory", "80GiB"
    )
    rows = dict(re.findall(r"^  (\S.*?)  +(.*)", text, re.MULTILINE)[::-1])
    assert (rows["replicas"], rows["ranks in each"], rows["in all"]) == ("2", "8", "16, on this machine")
    assert rows["attention"] == "heads 4 of 32; KV heads 1 of 4 (each on 2 ranks)"
    assert rows["drafts"] == "ngram, up to 4 a step"


@pytest.mark.parametrize(
    ("changes", "flags", "words"),
    [
        ({}, ["-tp", 7], "7 cannot divide 32 attention heads with 4 KV heads; use 1, 2, 3, 4, 8, 16 or 32."),
        ({}, ["-tp", 2**31 - 1], "use 1, 2, 3, 4, 8, 16 or 32."),
        ({"head_dim": 20}, ["-tp", 32], "packed 8 together; use 1, 2, 3, 4, 8 or 16."),
        ({"moe_intermediate_size": 24, "num_experts": 3}, ["-tp", 4], "24 wide; use 1, 2 or 3."),
        ({}, ["-tp", 2, "--distributed-executor-backend", "uni"], "uni runs one rank, and not 2; use mp."),
        ({}, ["--model-loader-extra-config", '{"num_threads": 0}'], "Expected `int` >= 1"),
    ],
)
def test_what_cannot_work_is_refused_with_what_can(plan, config_folder, changes, flags, words):
    with pytest.raises(StartupError, match=re.escape(words)):
        plan(config_folder(QWEN3_GPTQ, **changes), *flags)


def test_too_few_experts_to_place_whole_are_sliced_with_a_notice(plan, config_folder):
    planned = plan(config_folder(num_experts=3), "-tp", 4, "-ep", "--device-memory", "80GiB", "--json")
    assert planned["shares"]["experts"] == "width 192 of 768"
    assert planned["notices"] == [
        "Each rank holds a slice of every expert, because 4 ranks cannot divide 3 experts."
    ]


def test_workers_on_one_machine_share_its_memory_and_those_on_devices_do_not(config_folder):
    folder = config_folder(max_position_embeddings=1 << 20)
    spec, _ = read_model(folder)

    def filled(memory, **flags):
        deployment = resolve("m", folder, spec, EngineSettings(gpu_memory_utilization=1.0, **flags), memory)
        return deployment.sizes.weight_bytes + deployment.sizes.cache_bytes(deployment.capacity.num_pages, 0)

    machine, flags = Memory(16 * GIB, 16 * GIB), {"tensor_parallel_size": 4, "data_parallel_size": 2}
    assert 11 * GIB < 8 * filled(machine, **flags) < 12 * GIB
    assert (
        14 * GIB
        < filled(Memory(16 * GIB, 16 * GIB, is_dedicated=True), warm_spare=False, **flags)
        <= 15 * GIB
    )
    with pytest.raises(StartupError, match="The weights of the 32 workers on this machine take"):
        filled(machine, tensor_parallel_size=4, data_parallel_size=8)


@needs_real
@pytest.mark.parametrize(
    ("name", "form", "line", "weights_gib", "kv_bytes"),
    [
        ("Qwen3.5-397B-A17B", "bf16", lines.A, 47.0, 15_360 + 1_024),
        ("Qwen3.5-122B-A10B", "gptq", lines.B, 73.4 / 2, 12_288),
        ("Qwen3-30B-A3B", "bf16", lines.C, 56.9 / 8, 24_576),
        ("Qwen3.5-122B-A10B", "fp8", lines.D, 118.4 / 2, 12_288),
    ],
    ids="ABCD",
)
@pytest.mark.parametrize("kernels", ["triton", "flashinfer"])
def test_the_incidents_resolve(plan, tmp_path, monkeypatch, name, form, line, weights_gib, kv_bytes, kernels):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    folder = real(tmp_path, name, FORMATS[form])
    planned = plan(folder, *line, "--kernels", kernels, "--device-memory", "80GiB", "--json")
    rank = planned["per_rank"]
    assert rank["weight_bytes"] / GIB == pytest.approx(weights_gib, rel=0.07)
    assert rank["kv_bytes"] == rank["kv_pages"] * 16 * kv_bytes
    assert planned["full_length_requests"] >= 1
    for flag in {"--max-model-len", "--max-num-seqs"}.intersection(line):
        assert planned[flag[2:].replace("-", "_")] == int(line[line.index(flag) + 1])
    if line is lines.A:
        assert rank["state_bytes"] == rank["state_slots"] * 12_003_840
        assert planned["shares"]["experts"] == "split by expert: 32 of 512"


@needs_real
@pytest.mark.slow
@pytest.mark.parametrize("name", SIZES_THAT_WORK)
def test_every_real_config_resolves_at_every_size_that_can_work(plan, tmp_path, name):
    gptq = FORMATS["gptq"] if name.startswith("Qwen3.5") else QWEN3_GPTQ
    for quantisation in [None] if name.endswith("FP8") else [None, FORMATS["fp8"], gptq]:
        folder = real(tmp_path, name, quantisation)
        for size in range(1, 17):
            flags = ["-tp", size, "--device-memory", "1TiB", "--json"]
            if size in SIZES_THAT_WORK[name]:
                assert plan(folder, *flags)["ranks"] == size
                if re.search(r"-A\d+B", name):
                    assert plan(folder, *flags, "-ep")["expert_parallel"] == (size > 1)
            elif size in (5, 15):
                with pytest.raises(
                    StartupError, match=f"use {', '.join(map(str, SIZES_THAT_WORK[name][:-1]))}"
                ):
                    plan(folder, *flags)
