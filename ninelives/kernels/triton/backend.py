"""The kernel interface on torch tensors, for a CUDA device or for Triton's interpreter."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ninelives.errors import StartupError
from ninelives.kernels.batch import ForwardBatch, RopeAxes, Scores
from ninelives.kernels.draw import Ids
from ninelives.kernels.interface import Allocate, CacheShape, Floats
from ninelives.kernels.lora import LoraShape
from ninelives.kernels.memory import OUT_OF_MEMORY_WORDS
from ninelives.kernels.projections import Expert, ExpertBiases, Routing
from ninelives.kernels.triton import batch as batches
from ninelives.kernels.triton import rowwise, sampling
from ninelives.kernels.triton.activations import Columns, Deferred, Rows, Sum, tensor_of
from ninelives.kernels.triton.attention_plans import Attention
from ninelives.kernels.triton.device import COUNTERS, Chip, Choices, Device
from ninelives.kernels.triton.elementwise import Mapped
from ninelives.kernels.triton.encoders import TritonEncoders
from ninelives.kernels.triton.experts import Experts
from ninelives.kernels.triton.heads import HeadNorm, rotated
from ninelives.kernels.triton.kv_cache import KvCache, Libraries
from ninelives.kernels.triton.language import IS_INTERPRETED
from ninelives.kernels.triton.libraries import PRODUCTS, FlashAttention, Product
from ninelives.kernels.triton.lora import Lora
from ninelives.kernels.triton.projections import Linear
from ninelives.kernels.triton.staging import Stager
from ninelives.kernels.triton.state_pool import StatePool
from ninelives.specs.device import DeviceSpec, has_fp8_arithmetic
from ninelives.specs.model import Activation, Dtype, RecurrentSpec
from ninelives.specs.tuning import Candidate
from ninelives.weights.quantised import Weight
from ninelives.weights.stored import Stored

# Only torch's own CUDA allocator has an error type for it. None of these leaves the context broken.
_OUT_OF_MEMORY = ("out of memory", "ALLOC_FAILED", *OUT_OF_MEMORY_WORDS)


class TritonKernels(TritonEncoders, Stager):
    """Launches on the current stream of the current device, which must be `device`.

    `chip` stands in for the device's own, to compile for a chip that is not there.
    """

    is_asynchronous = True

    def __init__(
        self, dtype: Dtype, device: torch.device, spec: DeviceSpec | None = None, *, chip: Chip | None = None
    ) -> None:
        if chip is None:
            _check(dtype, device)
            chip = Chip.of(device)
        super().__init__(device)
        self.dtype: torch.dtype = getattr(torch, dtype)
        self._spec = spec = spec or DeviceSpec()
        self.context = Device(
            stager=self,
            chip=chip,
            dtype=self.dtype,
            has_fp8_arithmetic=has_fp8_arithmetic(chip.capability, dtype),
            is_deterministic=spec.is_deterministic,
            choices=Choices(),
            counters=self.zeros((COUNTERS,), np.int32),
        )
        # A library decides for itself how to split a sum.
        self._products: Sequence[Product] = () if spec.is_deterministic else PRODUCTS
        self._columns: dict[bytes, Tensor] = {}
        self.choose(spec.choices)

    def choose(self, chosen: Iterable[Candidate]) -> None:
        """A layout holds for the weights that are loaded from now on, and a kernel for all."""
        self.context.choices.replace(chosen)

    def as_tensor(self, x: Rows) -> Tensor:
        return x.values() if isinstance(x, Deferred) else x

    def add(self, x: Rows, residual: Rows) -> Rows:
        """Return the sum, which may overwrite x."""
        return Sum(self.context, tensor_of(self.context, x), tensor_of(self.context, residual))

    def use_threads(self, count: int) -> None:
        pass

    def place_weights(self, allocate: Allocate | None) -> None:
        """torch packs the weights in its own memory, so this backend cannot place them."""

    def linear(self, weights: Sequence[Weight], biases: Sequence[Stored]) -> Linear:
        return Linear(self.context, weights, biases, self._products)

    def glu(self, weights: Sequence[Weight], biases: Sequence[Stored], activation: Activation) -> Linear:
        return Linear(self.context, weights, biases, self._products, activation)

    def lora(self, shape: LoraShape) -> Lora:
        return Lora(self.context, shape)

    def experts(
        self,
        experts: Sequence[Expert],
        routing: Routing,
        activation: Activation,
        first: int = 0,
        biases: ExpertBiases | None = None,
    ) -> Callable[[Rows, Rows, Rows | None], Rows]:
        return Experts(self.context, experts, routing, activation, first, biases)

    def rms_norm(self, weight: Floats, eps: float) -> Callable[[Rows], Rows]:
        return rowwise.Norm(self.context, weight, eps)

    def head_norm(self, weights: Floats, eps: float) -> Callable[[Rows], Rows]:
        return HeadNorm(self.context, weights, eps)

    def sigmoid_gate(self, x: Rows, gates: Rows) -> Rows:
        fused = x.gated(gates) if isinstance(x, Attention) else None
        return (
            rowwise.Scaled(self.context, tensor_of(self.context, x), gates=gates) if fused is None else fused
        )

    def activate(self, gate: Rows, up: Rows, activation: Activation) -> Rows:
        return Mapped(self.context, activation, gate, up)

    def scale(self, x: Rows, factor: float, add: Rows | None = None) -> Rows:
        added = None if add is None else tensor_of(self.context, add)
        fused = x.scaled(factor, added) if isinstance(x, rowwise.Normed) else None
        return Mapped(self.context, "scale", x, added, factor) if fused is None else fused

    def soft_cap(self, x: Rows, cap: float) -> Rows:
        return Mapped(self.context, "soft_cap", x, constant=cap)

    def columns(self, x: Rows, chosen: Ids) -> Rows:
        """A model has few choices, and each is sent once, since a captured pass can send nothing."""
        key = chosen.tobytes()
        if key not in self._columns:
            self._columns[key] = self.send(chosen.astype(np.int32))
        return Columns(self.context, tensor_of(self.context, x), self._columns[key])

    def rope(
        self,
        x: Rows,
        positions: Tensor,
        table: Tensor,
        heads: int,
        head_dim: int,
        axes: RopeAxes | None = None,
    ) -> Rows:
        return rotated(self.context, x, positions, table, heads, head_dim, axes)

    def kv_cache(self, shape: CacheShape, allocate: Allocate | None = None) -> KvCache:
        return KvCache(self.context, shape, allocate, *self._attention_libraries(shape))

    def _attention_libraries(self, shape: CacheShape) -> tuple[Libraries, str]:
        """Return those that take this shape, and the name of the one that is the default, if any is."""
        is_offered = not self.context.is_deterministic and FlashAttention.takes(self.context, shape)
        return {FlashAttention.NAME: FlashAttention} if is_offered else {}, ""

    def state_pool(
        self, shape: RecurrentSpec, num_slots: int, dtype: Dtype, allocate: Allocate | None = None
    ) -> StatePool:
        return StatePool(
            self.context, shape, num_slots, dtype, "recurrence" not in self._spec.replaced, allocate
        )

    def take(self, x: Rows, rows: Tensor) -> Tensor:
        source = self.as_tensor(x)
        return rowwise.copy(source, source.new_empty(len(rows), source.shape[1]), rows, is_scatter=False)

    def put(self, target: Rows, rows: Tensor, source: Rows) -> None:
        rowwise.copy(self.as_tensor(source), self.as_tensor(target), rows, is_scatter=True)

    def join(self, left: Rows, right: Rows) -> Tensor:
        return torch.cat([tensor_of(self.context, left), tensor_of(self.context, right)], 1)

    def ids(self, tokens: Tensor) -> Tensor:
        return tokens[:, None]

    def prepare(self, batch: ForwardBatch, ahead: int = 0) -> None:
        batches.prepare(batch, ahead)

    def flag_non_finite(self, x: Rows, batch: ForwardBatch) -> None:
        batches.flag_non_finite(self.as_tensor(x), batch)

    def sample(self, logits: Rows, batch: ForwardBatch, first: int = 0) -> None:
        sampling.sample(self.context, self.as_tensor(logits), batch, first, processes=False)

    def score(self, logits: Rows, tokens: Tensor, counts: Tensor, scores: Scores) -> None:
        sampling.score(self.as_tensor(logits), tokens, counts, scores, normalises=True)

    def sample_processed(self, logits: Rows, batch: ForwardBatch, first: int = 0) -> Rows:
        return sampling.sample(self.context, self.as_tensor(logits), batch, first, processes=True)

    def score_logits(self, logits: Rows, tokens: Tensor, counts: Tensor, scores: Scores) -> None:
        sampling.score(self.as_tensor(logits), tokens, counts, scores, normalises=False)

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
        return self.context.constant(values).float()

    def download(self, x: Rows) -> Floats:
        return self.fetch(self.as_tensor(x).float()).wait()[0].copy()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """Any other error of the device passes, since it may be sticky and must end the worker.

        So does NCCL's own lack of memory, which ends its communicator.
        """
        try:
            with np.errstate(all="ignore"):  # the interpreter computes masked lanes in numpy
                yield
        except RuntimeError as error:
            is_shortage = (
                any(word in str(error) for word in _OUT_OF_MEMORY) and "nccl" not in str(error).lower()
            )
            if is_shortage or isinstance(error, torch.OutOfMemoryError):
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
