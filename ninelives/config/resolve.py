"""Turns settings into a deployment, or refuses them, before any weight is loaded."""

import os
from pathlib import Path

import msgspec

from ninelives.config.memory import Memory
from ninelives.config.pools import Findings, Sizes, size_pools
from ninelives.config.settings import EngineSettings, read_settings
from ninelives.errors import StartupError
from ninelives.specs.capacity import Capacity
from ninelives.specs.model import Dtype, ModelSpec
from ninelives.specs.tensors import weight_bytes
from ninelives.specs.worker import Backend, WorkerSpec

DEFAULT_STEP_TIMEOUT_S = 300.0
STEP_TIMEOUT_VARIABLE = "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"

_DTYPES: dict[str, Dtype] = {
    "bfloat16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "float32": "float32",
    "float": "float32",
}


class Deployment(msgspec.Struct, frozen=True, kw_only=True):
    """What will run, with nothing left to decide."""

    model: str
    settings: EngineSettings
    worker: WorkerSpec
    capacity: Capacity
    sizes: Sizes
    step_timeout_s: float
    notices: list[str]  # each default that had to move, and why

    @property
    def names(self) -> tuple[str, ...]:
        return self.settings.served_model_name or (self.model,)


def choose_kernels(settings: EngineSettings) -> Backend:
    return "reference" if settings.kernels == "reference" else "cpu"


def resolve(
    model: str, folder: Path, spec: ModelSpec, settings: EngineSettings, memory: Memory
) -> Deployment:
    """Raises one StartupError with a sentence for each setting that cannot work."""
    findings = Findings()
    if settings.kernels in ("triton", "flashinfer"):
        findings.problems.append(f"The {settings.kernels} kernels are not built yet; use cpu or reference.")
    max_length = settings.max_model_len or spec.max_length
    if not 2 <= max_length <= spec.max_length:
        findings.problems.append(f"--max-model-len is {max_length}; this model takes 2 to {spec.max_length}.")
        max_length = max(2, min(max_length, spec.max_length))
    dtype = _DTYPES.get(settings.dtype, spec.stored_dtype)
    sizes = Sizes(
        weight_bytes(spec), settings.block_size * spec.kv_bytes_per_token(dtype), spec.state_bytes(dtype)
    )
    capacity = size_pools(settings, sizes, max_length, memory, findings)
    max_length = _fit_context(max_length, capacity, sizes, settings, findings)
    step_timeout_s = _step_timeout_s(settings, findings)
    if findings.problems:
        raise StartupError(" ".join(findings.problems))
    worker = WorkerSpec(
        folder=str(folder),
        model=spec,
        kernels=choose_kernels(settings),
        dtype=dtype,
        page_size=capacity.page_size,
        num_pages=capacity.num_pages,
        max_length=max_length,
        max_step_tokens=min(settings.max_num_batched_tokens, capacity.longest_log),
        num_slots=capacity.num_slots,
        load_format="dummy" if settings.load_format == "dummy" else "safetensors",
    )
    return Deployment(
        model=model,
        settings=settings,
        worker=worker,
        capacity=capacity,
        sizes=sizes,
        step_timeout_s=step_timeout_s,
        notices=findings.notices,
    )


def _fit_context(
    max_length: int, capacity: Capacity, sizes: Sizes, settings: EngineSettings, findings: Findings
) -> int:
    peak = capacity.peak_pages(max_length)
    if not 0 < capacity.num_pages < peak:
        return max_length
    shortfall = f"{max_length} tokens need {peak} KV pages and the cache has {capacity.num_pages}"
    if not settings.max_model_len:
        findings.notices.append(f"--max-model-len is lowered to {capacity.longest_log}, because {shortfall}.")
        return capacity.longest_log
    needed_bytes = peak * sizes.page_bytes + capacity.num_slots * sizes.slot_bytes
    if settings.num_gpu_blocks_override:
        way_out = f" or raise --num-gpu-blocks-override to {peak}"
    elif settings.kv_cache_memory_bytes:
        way_out = f" or raise --kv-cache-memory-bytes to {needed_bytes}"
    else:
        way_out = ", as the memory holds no more"
    findings.problems.append(f"{shortfall}; lower --max-model-len to {capacity.longest_log}{way_out}.")
    return max_length


def _step_timeout_s(settings: EngineSettings, findings: Findings) -> float:
    text = os.environ.get(STEP_TIMEOUT_VARIABLE)
    if text and not settings.step_timeout:
        try:
            settings = read_settings(EngineSettings, {"step_timeout": float(text)})
        except (ValueError, StartupError):
            findings.problems.append(
                f"{STEP_TIMEOUT_VARIABLE} is {text!r}; use a positive number of seconds."
            )
    return settings.step_timeout or DEFAULT_STEP_TIMEOUT_S
