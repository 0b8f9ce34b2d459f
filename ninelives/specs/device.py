"""How a worker uses its device."""

import os
from typing import Literal

import msgspec

from ninelives.specs.model import Dtype
from ninelives.specs.tuning import Candidate

Backend = Literal["reference", "cpu", "triton", "flashinfer"]
CUDA_BACKENDS: tuple[Backend, ...] = ("triton", "flashinfer")
LEAST_CAPABILITY = 80  # the first compute capability with bfloat16
FP8_CAPABILITY = 89  # the first with FP8 arithmetic


def has_fp8_arithmetic(capability: int, dtype: Dtype) -> bool:
    """Whether FP8 weights get FP8 inputs. They never do under `--dtype float32`."""
    return capability >= FP8_CAPABILITY and dtype != "float32"


def is_interpreted() -> bool:
    """Whether Triton runs its kernels on the CPU. The values are those that Triton takes for true."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def is_on_cuda(backend: Backend) -> bool:
    return backend in CUDA_BACKENDS and not is_interpreted()


class DeviceSpec(msgspec.Struct, frozen=True, kw_only=True):
    step_cost_tokens: int = 6  # at this many tokens, arithmetic takes as long as reading the weights
    capability: int = 0  # of the GPU, such as 90 for compute capability 9.0; 0 where none is known
    max_rows: int = 256  # the most requests in one step
    max_leases: int = 256  # that are open at once; one whose last step is in flight needs no further row
    max_logprobs: int = 20
    logits_bytes: int = 32 << 20  # the most logits held at a time, counted in fp32
    graph_sizes: tuple[int, ...] = ()  # the CUDA graphs to capture, in tokens, rising
    is_named: bool = False  # the user chose the backend, so what fails in it is refused and not replaced
    replaced: tuple[str, ...] = ()  # operations whose library kernel failed its check, and is left to Triton
    is_deterministic: bool = False  # a request must get the same bits in any batch
    tuning_limit_s: float = 0.0  # the most time for tuning the kernels
    choices: tuple[Candidate, ...] = ()  # the kernels that tuning chose; other shapes use their defaults
    outlives: bool = False  # the weights and the pools are kept when a worker dies
    planned_bytes: int = 0  # what the weights and the pools will take of a GPU
