"""Which backend `auto` picks on a machine with GPUs, and what follows from it before anything loads."""

import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from ninelives import StartupError
from ninelives.config.backend import choose_kernels, expected_memory
from ninelives.config.declarations import read_settings
from ninelives.config.files import read_model
from ninelives.config.gpus import Gpu, visible_gpus
from ninelives.config.memory import GIB, Memory
from ninelives.config.operations import chosen_kernels
from ninelives.config.resolve import resolve
from ninelives.config.settings import EngineSettings
from ninelives.specs.model import AttentionSpec
from tests.support.tiny import write_tiny

H100 = "GPU-aa11, 9.0, 81559, 580.1, NVIDIA H100 80GB HBM3"
B200 = "GPU-bb22, 10.0, 183359, 580.1, NVIDIA B200"
A10 = "GPU-cc33, 8.6, 23028, 580.1, NVIDIA A10"
T4 = "GPU-dd44, 7.5, 15360, 580.1, Tesla T4"
NGRAM = {"method": "ngram", "num_speculative_tokens": 3}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives the machine an nvidia-smi that lists these GPUs, and Python these packages."""

    def install(*gpus, packages=("triton",), torch="2.13.0", status=0):
        tool = tmp_path / f"bin{len(list(tmp_path.iterdir()))}" / "nvidia-smi"
        tool.parent.mkdir()
        tool.write_text("#!/bin/sh\n" + "".join(f"echo '{gpu}'\n" for gpu in gpus) + f"exit {status}\n")
        tool.chmod(0o755)
        monkeypatch.setenv("PATH", str(tool.parent))
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: name in packages or None)
        monkeypatch.setattr(importlib.metadata, "version", lambda name: torch)

    for name in ("CUDA_VISIBLE_DEVICES", "TRITON_INTERPRET", "VLLM_BATCH_INVARIANT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    return install


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """The widths of Qwen3-30B-A3B."""
    spec, _ = read_model(write_tiny(tmp_path_factory.mktemp("moe"), "qwen3_moe"))
    sizes = {"hidden_size": 2048, "num_heads": 32, "num_kv_heads": 4, "head_dim": 128, "rotary_dim": 128}
    experts = replace(spec.experts, count=128, per_token=8, width=768)
    return replace(spec, experts=experts, max_length=40960, stored_dtype="bfloat16", **sizes)


def deploy(spec, **flags):
    settings = EngineSettings(**flags)
    return resolve("m", Path(), spec, settings, expected_memory(settings))


@pytest.mark.parametrize(
    ("gpus", "setup", "backend", "words"),
    [
        ([H100], {}, "triton", None),
        ([H100], {"packages": ("triton", "flashinfer")}, "flashinfer", None),
        ([], {}, "cpu", None),
        ([H100], {"status": 9}, "cpu", None),
        (["No devices were found"], {}, "cpu", None),
        ([H100], {"packages": ()}, "cpu", "install ninelives[cuda]"),
        ([H100], {"torch": "2.13.0+cpu"}, "cpu", "a build for the CPU"),
        ([T4], {}, "cpu", "compute capability is 7.5"),
    ],
)
def test_auto_takes_a_gpu_that_can_run_and_says_why_it_leaves_one(machine, moe, gpus, setup, backend, words):
    machine(*gpus, **setup)
    deployment = deploy(moe, max_model_len=64)
    assert deployment.worker.kernels == backend
    assert [words in notice for notice in deployment.notices] == [True] * bool(words)
    assert choose_kernels(EngineSettings(kernels="cpu")) == "cpu"


@pytest.mark.parametrize(
    ("chosen", "capabilities"),
    [("", []), ("-1", []), ("2,0", [86, 90]), ("GPU-bb", [100]), ("1,7,0", [100]), ("MIG-1234", [90])],
)
def test_only_the_visible_gpus_count(machine, monkeypatch, chosen, capabilities):
    machine(H100, B200, A10)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
    assert [gpu.capability for gpu in visible_gpus()] == capabilities


@pytest.mark.parametrize(
    ("order", "chosen", "shown", "names"),
    [
        (None, None, [H100, T4], ["NVIDIA H100 80GB HBM3", "Tesla T4"]),
        ("FASTEST_FIRST", "0", [H100], ["NVIDIA H100 80GB HBM3"]),
        ("PCI_BUS_ID", "0", [H100], ["Tesla T4"]),  # CUDA is not asked
        (None, None, [], ["Tesla T4", "NVIDIA H100 80GB HBM3"]),  # CUDA cannot start
    ],
)
def test_unlike_gpus_are_judged_in_cuda_s_order(machine, monkeypatch, order, chosen, shown, names):
    machine(T4, H100)
    monkeypatch.syspath_prepend(Path(__file__).parent / "libcuda")
    monkeypatch.setenv("SHOWN_GPUS", "\n".join(shown))
    monkeypatch.delenv("CUDA_DEVICE_ORDER")
    for name, value in (("CUDA_DEVICE_ORDER", order), ("CUDA_VISIBLE_DEVICES", chosen)):
        if value:
            monkeypatch.setenv(name, value)
    known = {"Tesla T4": (75, 15360 << 20, "580.1"), "NVIDIA H100 80GB HBM3": (90, 81559 << 20, "580.1")}
    assert visible_gpus() == [Gpu(name, *known[name]) for name in names]
    assert choose_kernels(EngineSettings()) == ("cpu" if names[0] == "Tesla T4" else "triton")


def test_auto_narrows_a_float32_model_only_on_a_real_gpu(machine, monkeypatch, moe):
    machine(H100)

    def dtype(stored="float32", **flags):
        deployment = deploy(replace(moe, stored_dtype=stored), max_model_len=64, **flags)
        return deployment.worker.dtype, sum("--dtype float32" in notice for notice in deployment.notices)

    assert (dtype(), dtype("float16")) == (("bfloat16", 1), ("float16", 0))
    assert dtype(dtype="float32") == dtype(kernels="cpu") == ("float32", 0)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert dtype(kernels="triton") == ("float32", 0)


def test_choosing_imports_no_torch(machine):
    machine(H100)
    code = (
        "import sys, ninelives.startup as s; from ninelives.config.gpus import visible_gpus;"
        "s.expected_memory(s.EngineSettings());"
        "print(len(visible_gpus()), {'torch', 'triton'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "1 set()\n"


def test_a_gpu_sets_the_memory_and_the_step(machine, moe):
    machine(H100, A10)
    assert expected_memory(EngineSettings()) == Memory(81559 << 20, 81559 << 20, is_dedicated=True)
    assert expected_memory(EngineSettings(data_parallel_size=2)).total_bytes < 23 * GIB
    machine(H100)
    large, on_cpu = deploy(moe).worker, deploy(moe, kernels="cpu").worker
    machine(A10)
    assert [one.max_step_tokens for one in (large, deploy(moe).worker, on_cpu)] == [8192, 2048, 256]
    assert large.device.step_cost_tokens > 10 * on_cpu.device.step_cost_tokens
    assert on_cpu.device.graph_sizes == ()


def test_graphs_cover_every_batch_and_follow_the_flags(machine, moe):
    machine(H100)

    def sizes(**flags):
        return deploy(moe, **flags).worker.device.graph_sizes

    assert (sizes()[:4], sizes()[-1]) == ((1, 2, 4, 8), 256)
    assert sizes(max_num_seqs=10) == (1, 2, 4, 8, 10)
    assert sizes(max_num_seqs=5, speculative_config=NGRAM) == (1, 2, 4, 8, 16, 20)
    assert sizes(enforce_eager=True) == ()
    config = {"cudagraph_capture_sizes": [512, 4, 16, 4], "cudagraph_mode": "FULL_DECODE_ONLY"}
    assert sizes(compilation_config=config) == (4, 16, 256)
    assert deploy(moe, compilation_config=config).notices == [
        "These keys of --compilation-config have no effect: cudagraph_mode."
    ]


@pytest.mark.parametrize(
    "sizes", [[0], [1.5], "8", [[1]], list(range(1, 300))], ids=lambda sizes: str(sizes)[:9]
)
def test_capture_sizes_that_are_no_sizes_are_refused(moe, sizes):
    with pytest.raises(StartupError, match="must list up to 256 positive integers"):
        deploy(moe, compilation_config={"cudagraph_capture_sizes": sizes})


@pytest.mark.parametrize(
    ("gpu", "flags", "kernel", "notice"),
    [
        (B200, {"tensor_parallel_size": 8}, "(trtllm), width 96 padded to 128", "width of 96 is padded"),
        (None, {"tensor_parallel_size": 8}, "width 96 padded to 128", "on a GPU of compute capability 10"),
        (H100, {"tensor_parallel_size": 8}, "flashinfer: fused experts (cutlass)", None),
        (B200, {"tensor_parallel_size": 8, "enable_expert_parallel": True}, "fused experts (trtllm)", None),
        (B200, {"tensor_parallel_size": 16}, "triton: grouped matmul", "48 would have to be padded to 128"),
        (A10, {}, "triton: grouped matmul", "no kernel for compute capability 8.6"),
        (B200, {"dtype": "float16"}, "triton: grouped matmul", "takes no float16"),
    ],
)
def test_experts_are_padded_or_routed_by_flashinfer_s_limits(machine, moe, gpu, flags, kernel, notice):
    machine(*[gpu] * 16 if gpu else [])
    deployment = deploy(moe, kernels="flashinfer", **flags)
    table = chosen_kernels(deployment.worker)
    assert table["experts"].endswith(kernel)
    assert (table["attention"], table["norm"]) == ("flashinfer: paged attention (fa2)", "triton: row norm")
    about_experts = [one for one in deployment.notices if "FlashInfer" in one]
    assert [notice in one for one in about_experts] == [True] * bool(notice)


def test_a_head_that_flashinfer_does_not_take_goes_to_triton(machine, moe):
    machine(H100)
    deployment = deploy(replace(moe, head_dim=80, rotary_dim=80), kernels="flashinfer")
    assert chosen_kernels(deployment.worker)["attention"].startswith("triton")
    assert "and not 80" in deployment.notices[0]


def test_plan_says_which_attention_flashinfer_leaves_to_triton(machine, moe):
    machine(H100)
    wide = AttentionSpec(layers=(0,), num_heads=32, num_kv_heads=4, head_dim=512)
    mixed = deploy(replace(moe, other_attention=(wide,)), kernels="flashinfer", kv_cache_dtype="fp8")
    assert chosen_kernels(mixed.worker)["attention"].endswith("(fa2), and triton for heads of 512")
    sinks = deploy(replace(moe, attention_sinks=True), kernels="flashinfer")
    assert chosen_kernels(sinks.worker)["attention"].startswith("triton")
    assert "no attention sinks" in sinks.notices[0]


@pytest.mark.parametrize(
    ("head_dim", "kv_heads", "dtype", "words"),
    [(576, 4, "bfloat16", "up to 512 values, and not 576"), (512, 1, "float32", "up to 16 heads .* not 32")],
)
def test_heads_that_the_gpu_s_kernels_cannot_hold_are_refused(machine, moe, head_dim, kv_heads, dtype, words):
    machine(B200)
    with pytest.raises(StartupError, match=f"{words}; use --kernels cpu"):
        deploy(replace(moe, head_dim=head_dim, num_kv_heads=kv_heads), dtype=dtype, max_model_len=64)


def test_under_auto_flashinfer_s_limits_get_no_notice(machine, moe):
    machine(H100, packages=("triton", "flashinfer"))
    deployment = deploy(replace(moe, head_dim=80, rotary_dim=80))
    assert (deployment.worker.kernels, deployment.notices) == ("flashinfer", [])


@pytest.mark.parametrize(
    ("variable", "flag", "is_deterministic"),
    [("", None, False), ("0", None, False), ("1", None, True), ("0", True, True), ("1", False, False)],
)
def test_determinism_keeps_auto_from_flashinfer(machine, monkeypatch, moe, variable, flag, is_deterministic):
    machine(H100, packages=("triton", "flashinfer"))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", variable)
    worker = deploy(moe, deterministic=flag).worker
    assert worker.device.is_deterministic == is_deterministic
    assert worker.kernels == ("triton" if is_deterministic else "flashinfer")


def test_determinism_changes_nothing_on_the_cpu_kernels(machine, moe):
    machine()
    flags = {"max_model_len": 64, "num_gpu_blocks_override": 8}
    assert deploy(moe, deterministic=True, **flags).worker == deploy(moe, **flags).worker


@pytest.mark.parametrize(
    ("variable", "flags", "words"),
    [
        ("", {"kernels": "reference", "deterministic": True}, "--deterministic needs .* use --kernels cpu"),
        ("1", {"kernels": "flashinfer"}, "VLLM_BATCH_INVARIANT=1 needs .* use --kernels triton"),
        ("yes", {}, "VLLM_BATCH_INVARIANT is 'yes'; use 1 or 0"),
    ],
)
def test_determinism_that_cannot_be_given_is_refused(machine, monkeypatch, moe, variable, flags, words):
    machine(H100)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", variable)
    with pytest.raises(StartupError, match=words):
        deploy(moe, **flags)


def test_only_a_real_gpu_is_tuned_by_default(machine, monkeypatch, moe):
    machine(H100)

    def limits_s(kernels):
        deployments = [
            deploy(moe, kernels=kernels, max_model_len=64, tuning_time_limit=given) for given in (None, 0, 7)
        ]
        assert [bool(one.notices) for one in deployments] == [False, False, kernels in ("cpu", "reference")]
        return [one.worker.device.tuning_limit_s for one in deployments]

    assert limits_s("auto") == limits_s("flashinfer") == [300, 0, 7]
    assert limits_s("cpu") == limits_s("reference") == [0, 0, 0]
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert limits_s("triton") == [0, 0, 7]


@pytest.mark.parametrize("limit", [-1.0, float("nan"), float("inf")])
def test_a_tuning_limit_that_is_no_time_is_refused(limit):
    with pytest.raises(StartupError, match="--tuning-time-limit cannot be"):
        read_settings(EngineSettings, {"tuning_time_limit": limit})
