"""The kernel interface on torch tensors, for a CUDA device or for Triton's interpreter."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ninelives.errors import StartupError
from ninelives.kernels.batch import ForwardBatch, Scores
from ninelives.kernels.draw import Ids
from ninelives.kernels.interface import Allocate, CacheShape, Floats
from ninelives.kernels.triton import batch as batches
from ninelives.kernels.triton import rowwise, sampling
from ninelives.kernels.triton.device import Chip, Device
from ninelives.kernels.triton.experts import TritonProjections
from ninelives.kernels.triton.kv_cache import KvCache
from ninelives.kernels.triton.language import IS_INTERPRETED
from ninelives.kernels.triton.staging import Stager
from ninelives.kernels.triton.state_pool import StatePool
from ninelives.specs.model import Dtype, RecurrentSpec

# Only torch's own CUDA allocator has an error type for it. None of these leaves the context broken.
_OUT_OF_MEMORY = ("out of memory", "ALLOC_FAILED", "can't allocate memory", "not enough memory", "bad_alloc")


class TritonKernels(TritonProjections, Stager):
    """Launches on the current stream of the current device, which must be `device`.

    `chip` stands in for the device's own, to compile for a chip that is not there.
    """

    is_asynchronous = True

    def __init__(
        self, dtype: Dtype, device: torch.device, *, use_fla: bool = True, chip: Chip | None = None
    ) -> None:
        if chip is None:
            _check(dtype, device)
            chip = Chip.of(device)
        Stager.__init__(self, device)
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.context = self._on = Device(self, chip, self.dtype)
        self._use_fla = use_fla
        self._columns: dict[bytes, Tensor] = {}

    def use_threads(self, count: int) -> None:
        pass

    def place_weights(self, allocate: Allocate | None) -> None:
        """They are packed by torch, in its own memory."""

    def rms_norm(self, weight: Floats, eps: float) -> Callable[[Tensor], Tensor]:
        return rowwise.Norm(self._on, weight[None], eps, in_place=False)

    def head_norm(self, weights: Floats, eps: float) -> Callable[[Tensor], Tensor]:
        return rowwise.Norm(self._on, weights, eps, in_place=True)

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return rowwise.sigmoid_gate(self._on, x, gates)

    def columns(self, x: Tensor, chosen: Ids) -> Tensor:
        """A model has few choices, and each is sent once, since a captured pass can send nothing."""
        key = chosen.tobytes()
        if key not in self._columns:
            self._columns[key] = self.send(chosen)
        return x[:, self._columns[key]]

    def rope(self, x: Tensor, positions: Tensor, table: Tensor, heads: int, head_dim: int) -> Tensor:
        return rowwise.rope(self._on.rows(x), positions, table, heads, head_dim)

    def kv_cache(self, shape: CacheShape, allocate: Allocate | None = None) -> KvCache:
        return KvCache(self._on, shape, allocate)

    def state_pool(
        self, shape: RecurrentSpec, num_slots: int, dtype: Dtype, allocate: Allocate | None = None
    ) -> StatePool:
        return StatePool(self._on, shape, num_slots, dtype, self._use_fla, allocate)

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        return rowwise.copy(x, x.new_empty(len(rows), x.shape[1]), rows, is_scatter=False)

    def put(self, target: Tensor, rows: Tensor, source: Tensor) -> None:
        rowwise.copy(source, target, rows, is_scatter=True)

    def join(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.cat([self._on.rows(left), self._on.rows(right)], 1)

    def ids(self, tokens: Tensor) -> Tensor:
        return tokens[:, None]

    def prepare(self, batch: ForwardBatch, ahead: int = 0) -> None:
        batches.prepare(batch, ahead)

    def flag_non_finite(self, x: Tensor, batch: ForwardBatch) -> None:
        batches.flag_non_finite(x, batch)

    def sample(self, logits: Tensor, batch: ForwardBatch, first: int = 0) -> None:
        sampling.sample(self._on, logits, batch, first)

    def score(self, logits: Tensor, tokens: Tensor, counts: Tensor, scores: Scores) -> None:
        sampling.score(logits, tokens, counts, scores)

    def accept(self, batch: ForwardBatch) -> None:
        batches.accept(batch)

    def append_drafts(self, batch: ForwardBatch) -> None:
        batches.append_drafts(batch)

    def match_ngrams(self, batch: ForwardBatch, shortest: int, longest: int) -> None:
        batches.match_ngrams(batch, shortest, longest)

    def flush(self) -> None:
        """A launch has already started."""

    def upload(self, values: Floats) -> Tensor:
        """The values stay in fp32, which the recurrence's weights need. Operations narrow their inputs."""
        return self._on.constant(values).float()

    def download(self, x: Tensor) -> Floats:
        return self.fetch(x.float()).wait()[0].copy()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Any other error of the device passes, since it may be sticky and must end the worker."""
        try:
            with np.errstate(all="ignore"):  # the interpreter computes masked lanes in numpy
                yield
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or any(
                word in str(error) for word in _OUT_OF_MEMORY
            ):
                self._settle()
                raise MemoryError(str(error)) from error
            raise

    def _settle(self) -> None:
        """Wait for what a starved step has queued. A sticky error that passed for a shortage shows here.

        A kernel is loaded at its first launch, into memory that torch's cache would never give up for it.
        """
        if self.device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()


def _check(dtype: Dtype, device: torch.device) -> None:
    if device.type != "cuda" and not IS_INTERPRETED:
        raise StartupError("The triton kernels need an NVIDIA GPU, or TRITON_INTERPRET=1; use --kernels cpu.")
    if IS_INTERPRETED and dtype == "bfloat16":
        raise StartupError("Triton's interpreter cannot compute in bfloat16; use --dtype float32 or float16.")
