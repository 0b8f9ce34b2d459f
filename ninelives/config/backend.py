"""What depends on the device: the kernels, the size of a step, and the steps that become graphs."""

import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Iterable
from typing import Annotated

import msgspec
from msgspec.structs import replace

from ninelives.config.findings import Findings
from ninelives.config.gpus import visible_gpus
from ninelives.config.memory import GIB, Memory, gpu_memory, machine_memory
from ninelives.config.operations import objection, operations, padded_width
from ninelives.config.settings import EngineSettings
from ninelives.specs.device import CUDA_BACKENDS, LEAST_CAPABILITY, Backend, DeviceSpec, is_on_cuda
from ninelives.specs.limits import triton_attention_objection
from ninelives.specs.worker import WorkerSpec

CPU_STEP_TOKENS = 256
GPU_STEP_TOKENS = 8192
SMALL_GPU_STEP_TOKENS = 2048  # a step's activations would take too much of a small GPU
SMALL_GPU_BYTES = 64 * GIB
GPU_STEP_COST_TOKENS = 128  # an estimate, from data sheets' ratios of arithmetic to bandwidth
GPU_LOGITS_BYTES = 256 << 20  # a full batch at once, so that the output matrix is read once
MAX_GRAPH_TOKENS = 512  # by default; past it, launches are a small part of a step
MAX_GRAPH_SIZES = 256
UNKNOWN_GPU = Memory(1024 * GIB, 1024 * GIB, is_dedicated=True)  # so large that it refuses nothing
SIZES_KEY = "cudagraph_capture_sizes"
DEFAULT_TUNING_LIMIT_S = 300.0
DETERMINISTIC_VARIABLE = "VLLM_BATCH_INVARIANT"

_Sizes = Annotated[list[Annotated[int, msgspec.Meta(ge=1)]], msgspec.Meta(max_length=MAX_GRAPH_SIZES)]


def choose_kernels(settings: EngineSettings) -> Backend:
    if settings.kernels != "auto":
        return settings.kernels
    if not visible_gpus() or _why_not_cuda():
        return "cpu"
    has_flashinfer = importlib.util.find_spec("flashinfer") is not None
    return "flashinfer" if has_flashinfer and not wants_determinism(settings) else "triton"


def expected_memory(settings: EngineSettings) -> Memory:
    """Return the memory of one worker's device, as far as it is known before the self-check."""
    if not is_on_cuda(choose_kernels(settings)):
        return machine_memory(settings.tensor_parallel_size * settings.data_parallel_size)
    if settings.distributed_executor_backend == "ray":  # the host's own GPUs say nothing of the cluster's
        return UNKNOWN_GPU
    return gpu_memory(settings.tensor_parallel_size * settings.data_parallel_size) or UNKNOWN_GPU


def default_step_tokens(settings: EngineSettings, memory: Memory) -> int:
    if not is_on_cuda(choose_kernels(settings)):
        return CPU_STEP_TOKENS
    return SMALL_GPU_STEP_TOKENS if memory.total_bytes < SMALL_GPU_BYTES else GPU_STEP_TOKENS


def fit_to_backend(worker: WorkerSpec, settings: EngineSettings, findings: Findings) -> WorkerSpec:
    """Fill in the worker's `DeviceSpec`, and report what its kernels cannot do."""
    leases = settings.wanted_num_seqs(is_encoder=worker.model.is_encoder)
    leases = min(leases, worker.num_slots or leases, worker.num_pages)
    rows = min(leases, worker.max_step_tokens)
    sizes = _graph_sizes(worker, rows, settings, findings)
    _check_deterministic(worker.kernels, settings, findings)
    device = DeviceSpec(
        max_rows=rows,
        max_leases=leases,
        max_logprobs=settings.max_logprobs,
        is_named=settings.kernels != "auto",
        is_deterministic=worker.kernels in CUDA_BACKENDS and wants_determinism(settings),
        tuning_limit_s=_tuning_limit_s(worker.kernels, settings, findings),
        outlives=sys.platform == "linux",
    )
    gpus = visible_gpus()
    if is_on_cuda(worker.kernels):
        device = replace(
            device,
            step_cost_tokens=GPU_STEP_COST_TOKENS,
            logits_bytes=GPU_LOGITS_BYTES,
            capability=gpus[0].capability if gpus else 0,
            graph_sizes=() if settings.enforce_eager else sizes,
        )
    elif worker.kernels in CUDA_BACKENDS and settings.compilation_config and not settings.enforce_eager:
        device = replace(device, graph_sizes=sizes)  # the interpreter pads such steps, and captures nothing
    elif settings.kernels == "auto" and gpus and (reason := _why_not_cuda()):
        findings.notices.append(f"The model runs on the CPU and not on the {gpus[0].name}, because {reason}.")
    worker = replace(worker, device=device)
    if worker.kernels in CUDA_BACKENDS:
        findings.problems += _attention_problems(worker)
    if settings.kernels == "flashinfer":  # under `auto` its kernels are only candidates
        findings.notices += _flashinfer_notices(worker)
    return worker


def useful_sizes(sizes: Iterable[int], worker: WorkerSpec, rows: int) -> tuple[int, ...]:
    """Cap the graphs' sizes at the largest decode step of `rows` rows, drafts included."""
    largest = min(rows * (1 + worker.max_drafts), worker.max_step_tokens)
    return tuple(sorted({min(size, largest) for size in sizes}))


def wants_determinism(settings: EngineSettings) -> bool:
    if settings.deterministic is None:
        return os.environ.get(DETERMINISTIC_VARIABLE, "").strip() == "1"
    return settings.deterministic


def _check_deterministic(kernels: Backend, settings: EngineSettings, findings: Findings) -> None:
    text = os.environ.get(DETERMINISTIC_VARIABLE, "").strip()
    if settings.deterministic is None and text not in ("", "0", "1"):
        findings.problems.append(f"{DETERMINISTIC_VARIABLE} is {text!r:.40}; use 1 or 0.")
    if wants_determinism(settings) and kernels in ("reference", "flashinfer"):
        asked = "--deterministic" if settings.deterministic else f"{DETERMINISTIC_VARIABLE}=1"
        findings.problems.append(
            f"{asked} needs kernels whose results do not depend on the batch, and the {kernels} kernels' do; "
            f"use --kernels {'cpu' if kernels == 'reference' else 'triton'}."
        )


def _tuning_limit_s(kernels: Backend, settings: EngineSettings, findings: Findings) -> float:
    given = settings.tuning_time_limit
    if kernels not in CUDA_BACKENDS:
        if given:
            findings.notices.append(
                f"--tuning-time-limit has no effect: the {kernels} kernels are not tuned."
            )
        return 0.0
    if given is None:  # the interpreter's times say nothing of a GPU's
        return DEFAULT_TUNING_LIMIT_S if is_on_cuda(kernels) else 0.0
    return given


def _why_not_cuda() -> str | None:
    capability = visible_gpus()[0].capability
    if 0 < capability < LEAST_CAPABILITY:
        return f"its compute capability is {capability / 10} and the kernels need {LEAST_CAPABILITY / 10}"
    if importlib.metadata.version("torch").endswith("+cpu"):
        return "this torch is a build for the CPU; install one for CUDA"
    if not importlib.util.find_spec("triton"):
        return "Triton is missing; install ninelives[cuda]"
    return None


def _graph_sizes(
    worker: WorkerSpec, rows: int, settings: EngineSettings, findings: Findings
) -> tuple[int, ...]:
    config = settings.compilation_config or {}
    findings.note_idle_keys("--compilation-config", config.keys() - {SIZES_KEY})
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 128, 16), *range(128, MAX_GRAPH_TOKENS + 1, 32)]
    if config.get(SIZES_KEY) is not None:
        try:
            sizes = msgspec.convert(config[SIZES_KEY], _Sizes)
        except msgspec.ValidationError:
            findings.problems.append(
                f"{SIZES_KEY} of --compilation-config must list up to {MAX_GRAPH_SIZES} positive integers."
            )
    return useful_sizes(sizes, worker, rows)


def _attention_problems(worker: WorkerSpec) -> list[str]:
    reasons = (triton_attention_objection(group, worker.dtype) for group in worker.local.attention_groups)
    return [
        f"The {worker.kernels} kernels cannot attend for this model: {reason}; use --kernels cpu."
        for reason in dict.fromkeys(reasons)
        if reason
    ]


def _flashinfer_notices(worker: WorkerSpec) -> list[str]:
    notices = [
        f"Triton serves the {operation} in place of FlashInfer, because {reason}."
        for operation in operations(worker.local)
        if operation in ("attention", "experts") and (reason := objection(worker, operation))
    ]
    width, padded = worker.local.experts.width, padded_width(worker)
    if worker.local.experts.layers and padded > width:
        where = "" if worker.device.capability else " on a GPU of compute capability 10"
        notices.append(
            f"Each expert's width of {width} is padded with zeros to {padded}{where}, as FlashInfer needs."
        )
    return notices
