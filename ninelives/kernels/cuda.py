"""Chooses a GPU, reads its memory, and captures and times graphs on it."""

import importlib.util
import logging
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ninelives.errors import StartupError
from ninelives.kernels.interface import Kernels
from ninelives.specs.device import LEAST_CAPABILITY, Backend, DeviceSpec, is_interpreted
from ninelives.specs.model import Dtype

MAX_OUTSIDE_TORCH_BYTES = 2 << 30  # if more of a GPU is gone, another process has taken it
_TIMED_REPLAYS = 15
_EXTRAS = {"triton": "cuda", "flashinfer": "flashinfer"}


def open_gpu(backend: Backend, dtype: Dtype, index: int, spec: DeviceSpec | None) -> Kernels[Any]:
    for package in ("triton", backend):
        if not importlib.util.find_spec(package):
            raise StartupError(f"The package {package} is missing; install ninelives[{_EXTRAS[backend]}].")
    device = select_device(index)
    if backend == "flashinfer":
        if device.type != "cuda":
            raise StartupError("FlashInfer needs a GPU; unset TRITON_INTERPRET, or use --kernels triton.")
        from ninelives.kernels.flashinfer.backend import FlashinferKernels

        return FlashinferKernels(dtype, device, spec)
    from ninelives.kernels.triton.backend import TritonKernels

    return TritonKernels(dtype, device, spec)


def select_device(index: int) -> torch.device:
    """Make a GPU the current one, which creates its context. Triton's interpreter needs none."""
    if is_interpreted():
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "finds no GPU that its driver can run" if torch.version.cuda else "is built without CUDA"
        raise StartupError(f"torch {torch.__version__} {cause}; use --kernels cpu, or mend the installation.")
    if index >= (count := torch.cuda.device_count()):
        raise StartupError(
            f"These settings need {index + 1} GPUs and CUDA sees {count}; "
            "lower --tensor-parallel-size or --data-parallel-size."
        )
    if (found := capability(torch.device("cuda", index))) < LEAST_CAPABILITY:
        raise StartupError(
            f"The GPU has compute capability {found / 10} and the kernels need {LEAST_CAPABILITY / 10}; "
            "use --kernels cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def capability(device: torch.device) -> int:
    if device.type != "cuda":
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def free_and_total(index: int) -> tuple[int, int]:
    """A GPU's bytes, once this process has its context there. A GPU too full for one has none free."""
    try:
        return torch.cuda.mem_get_info(select_device(index))
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise
        return 0, torch.cuda.get_device_properties(index).total_memory


class Meter:
    """What this process takes of the current GPU, from now on."""

    def __init__(self) -> None:
        self._room_bytes = self._room()

    def restart(self) -> None:
        """Forget the peak so far."""
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    def held_bytes(self) -> int:
        return torch.cuda.memory_allocated()

    def peak_bytes(self) -> int:
        """Torch's greatest reserve, graphs' pools included, and what libraries and code took beside it."""
        torch.cuda.synchronize()
        beside = min(max(self._room_bytes - self._room(), 0), MAX_OUTSIDE_TORCH_BYTES)
        return torch.cuda.max_memory_reserved() + beside

    def _room(self) -> int:
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()


class Capturer:
    """Captures graphs that share one pool of memory, since only one runs at a time."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        # Even one that failed is kept: torch frees the stream's cuBLAS workspace with any of its graphs.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def __call__(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Run the pass once, then capture it. Each replay gives the same tensor, filled anew."""
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        torch.cuda.synchronize()
        try:
            # `torch.cuda.graph` leaves its stream current if the capture fails, so this restores it.
            with torch.cuda.stream(self._stream):
                forward()  # compiles, and gives cuBLAS its workspace for this stream
                # NCCL's watchdog thread goes on calling CUDA meanwhile.
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    output = forward()
        finally:
            torch.cuda.synchronize()  # what follows runs on another stream, over the same pools

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def time_replays(work: Callable[[], Tensor]) -> int:
    """Return the median nanoseconds of the work as a graph.

    In a real step, other layers' weights have passed through the L2 cache since. So before each replay the
    GPU reads more than that holds, which also keeps it busy while the host queues the replay.
    """
    replay, pairs = Capturer()(work), []
    cache_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    other = torch.zeros(cache_bytes, dtype=torch.float32, device="cuda")
    for _ in range(_TIMED_REPLAYS):
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
        other.sum()
        began.record()
        replay()
        ended.record()
        pairs.append((began, ended))
    torch.cuda.synchronize()
    return round(1e6 * float(statistics.median(began.elapsed_time(ended) for began, ended in pairs)))


def report_compiling() -> None:
    """From now on, log each Triton kernel that is compiled. The warm-up should have left none."""
    import triton

    def report(*, fn: Any, **_: Any) -> None:
        logging.getLogger("ninelives").warning("The kernel %s was compiled while serving.", fn.name)

    triton.knobs.runtime.jit_post_compile_hook = report
