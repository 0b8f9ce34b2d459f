"""The kernel interface in plain torch."""

import contextlib
import math
import zlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ninelives import machine
from ninelives.kernels.batch import ForwardBatch, Ints, RopeAxes, Scores
from ninelives.kernels.checksums import Labels, cell_labels
from ninelives.kernels.draw import DROPPED, NO_TOKEN, NON_FINITE, Ids
from ninelives.kernels.interface import Allocate, AttentionOptions, CacheShape, Floats
from ninelives.kernels.memory import OUT_OF_MEMORY_WORDS, HostArrays, reserve
from ninelives.kernels.reference import sampling
from ninelives.kernels.reference.batch import accept, append_drafts, live_rows, match_ngrams, prepare
from ninelives.kernels.reference.encoders import ReferenceEncoders
from ninelives.kernels.reference.projections import Arithmetic, ReferenceProjections, activated
from ninelives.kernels.reference.recurrence import StatePool
from ninelives.specs.model import KV_BYTES, Activation, Dtype, RecurrentSpec
from ninelives.weights.quantised import FP8_MAX

_QUERY_ROWS = 128  # of a span, at a time


class _KvCache:
    def __init__(self, shape: CacheShape, allocate: Allocate) -> None:
        self._shape, self._is_fp8 = shape, shape.dtype == "float8_e4m3fn"
        sizes = (shape.num_pages, shape.page_size, shape.num_layers, 2, shape.num_kv_heads, shape.head_dim)
        memory = allocate(math.prod(sizes) * KV_BYTES[shape.dtype])
        self._pool = torch.from_numpy(memory).view(getattr(torch, shape.dtype)).view(sizes)
        self._cell_bytes = memory.reshape(shape.num_pages * shape.page_size, -1)
        self._checksums = allocate(4 * len(self._cell_bytes)).view(np.uint32)

    def plan(self, batch: ForwardBatch) -> None:
        pass

    def attend(self, batch: ForwardBatch, layer: int, qkv: Tensor, options: AttentionOptions) -> Tensor:
        shape = self._shape
        if not options.is_shared:
            self.store(batch, layer, qkv, options)
        y = qkv.new_zeros(len(qkv), shape.num_heads * shape.head_dim)
        for _, seat, tokens, start, end in live_rows(batch):
            first = max(int(options.skip_first), start + 1 - shape.window if shape.window else 0)
            ends = torch.arange(start, end) + 1
            if (visible_ends := options.visible_ends(batch)) is not None:
                ends = ends.maximum(torch.from_numpy(visible_ends[tokens]))
            cells = self._cells(batch, seat, first, end)
            y[tokens] = self._attend(layer, qkv[tokens], cells, ends - first, options)
        return y

    def store(self, batch: ForwardBatch, layer: int, qkv: Tensor, options: AttentionOptions) -> None:
        pool = self._pool.flatten(0, 1)[:, layer]
        both = qkv[:, self._shape.num_heads * self._shape.head_dim :].reshape(-1, *pool.shape[1:])
        if self._is_fp8:
            both = (both / _kv_scales(options)).clamp(-FP8_MAX, FP8_MAX)
        for _, seat, tokens, start, end in live_rows(batch):
            pool[self._cells(batch, seat, start, end)] = both[tokens].to(pool.dtype)

    def zero(self, pages: Sequence[int], first_cell: int = 0) -> None:
        self._pool[list(pages), first_cell:] = 0

    def write_checksums(self, batch: ForwardBatch) -> None:
        for _, seat, tokens, start, end in live_rows(batch):
            cells = self._cells(batch, seat, start, end).numpy()
            self._checksums[cells] = self._hashes(cells) + cell_labels(batch.tokens[tokens], start)

    def read_labels(self, pages: Sequence[int]) -> Labels:
        size = self._shape.page_size
        cells = np.add.outer(np.multiply(pages, size), np.arange(size)).ravel()
        return np.reshape(self._checksums[cells] - self._hashes(cells), (-1, size))

    def _hashes(self, cells: Ids) -> Labels:
        return np.array([zlib.crc32(self._cell_bytes[cell]) for cell in cells], np.uint32)

    def _cells(self, batch: ForwardBatch, seat: int, start: int, end: int) -> Tensor:
        positions, size = torch.arange(start, end), self._shape.page_size
        pages = torch.from_numpy(batch.leases.table_for(self._shape.window)[seat])
        return pages[positions // size] * size + positions % size

    def _attend(
        self, layer: int, qkv: Tensor, cells: Tensor, ends: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Each token sees the cells before its entry of `ends`."""
        shape, start = self._shape, len(cells) - len(qkv)
        heads = qkv.view(len(qkv), -1, shape.head_dim)
        both = self._pool.flatten(0, 1)[cells, layer].float()
        keys, values = (both * _kv_scales(options) if self._is_fp8 else both).unbind(1)
        queries = heads[:, : shape.num_heads].reshape(len(qkv), shape.num_kv_heads, -1, shape.head_dim)
        positions = torch.arange(len(cells))
        outputs = []
        for first in range(0, len(qkv), _QUERY_ROWS):
            rows = slice(first, first + _QUERY_ROWS)
            scores = torch.einsum("qhgd,khd->hgqk", queries[rows], keys) * options.scale
            if options.soft_cap:
                scores = options.soft_cap * (scores / options.soft_cap).tanh()
            ages = positions[start:][rows, None] - positions
            is_hidden = (positions >= ends[rows, None]) | (ages >= (shape.window or len(cells)))
            scores.masked_fill_(is_hidden, -math.inf)
            if options.sinks is not None:
                sinks = torch.tensor(options.sinks).view(shape.num_kv_heads, -1, 1, 1)
                scores = torch.cat([scores, sinks.expand(*scores.shape[:3], 1)], dim=3)
            probs = scores.softmax(-1)[..., : len(cells)]
            outputs.append(torch.einsum("hgqk,khd->qhgd", probs, values).flatten(1))
        return torch.cat(outputs)


def _kv_scales(options: AttentionOptions) -> Tensor:
    return torch.tensor([options.k_scale, options.v_scale])[:, None, None]


class ReferenceKernels(ReferenceProjections, ReferenceEncoders, HostArrays):
    def __init__(self, fp8_from: Dtype | None = None, int8_input_bits: int = 0) -> None:
        self.arithmetic = Arithmetic(fp8_from, int8_input_bits)
        torch.set_num_threads(machine.thread_count())

    def rms_norm(self, weight: Floats, eps: float) -> Callable[[Tensor], Tensor]:
        gain = torch.from_numpy(weight)
        return lambda x: x * torch.rsqrt(x.square().mean(1, keepdim=True) + eps) * gain

    def head_norm(self, weights: Floats, eps: float) -> Callable[[Tensor], Tensor]:
        gains = torch.from_numpy(weights)

        def norm(x: Tensor) -> Tensor:
            heads = x[:, : gains.numel()].reshape(len(x), *gains.shape)
            normed = heads * torch.rsqrt(heads.square().mean(2, keepdim=True) + eps) * gains
            return torch.cat([normed.flatten(1), x[:, gains.numel() :]], dim=1)

        return norm

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return x * gates.sigmoid()

    def activate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        return activated(gate, up, activation)

    def scale(self, x: Tensor, factor: float, add: Tensor | None = None) -> Tensor:
        return (x if add is None else x + add) * factor

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return cap * (x / cap).tanh()

    def columns(self, x: Tensor, chosen: Ids) -> Tensor:
        return x[:, torch.from_numpy(chosen)]

    def rope(
        self,
        x: Tensor,
        positions: Ints,
        table: Floats,
        heads: int,
        head_dim: int,
        axes: RopeAxes | None = None,
    ) -> Tensor:
        rows = positions[:, None] + (axes.offsets[:, np.tile(axes.of_pairs, 2)] if axes else 0)
        cos, sin = torch.from_numpy(np.take_along_axis(table, rows.clip(0), 0))[:, None].chunk(2, dim=2)
        width, half = heads * head_dim, cos.shape[2]
        parts = x[:, :width].reshape(len(x), heads, head_dim)
        a, b, rest = parts[..., :half], parts[..., half : 2 * half], parts[..., 2 * half :]
        turned = torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=2)
        return torch.cat([turned.flatten(1), x[:, width:]], dim=1)

    def use_threads(self, count: int) -> None:
        torch.set_num_threads(count)

    def state_pool(
        self, shape: RecurrentSpec, num_slots: int, dtype: Dtype, allocate: Allocate | None = None
    ) -> StatePool:
        return StatePool(shape, num_slots, dtype, allocate or reserve)

    def kv_cache(self, shape: CacheShape, allocate: Allocate | None = None) -> _KvCache:
        return _KvCache(shape, allocate or reserve)

    def take(self, x: Tensor, rows: Ints) -> Tensor:
        return x[torch.from_numpy(rows.clip(0))]

    def put(self, target: Tensor, rows: Ints, source: Tensor) -> None:
        places = torch.from_numpy(rows)
        target[places[places >= 0]] = source[places >= 0]

    def join(self, left: Tensor, right: Tensor) -> Tensor:
        return torch.cat([left, right], dim=1)

    def ids(self, tokens: Ints) -> Tensor:
        return torch.tensor(tokens)[:, None]

    def prepare(self, batch: ForwardBatch, ahead: int = 0) -> None:
        prepare(batch, ahead)

    def flag_non_finite(self, x: Tensor, batch: ForwardBatch) -> None:
        for row, _, tokens, _, _ in live_rows(batch):
            if not x[tokens].isfinite().all():
                batch.outputs.faults[row] = NON_FINITE

    def sample(self, logits: Tensor, batch: ForwardBatch, first: int = 0) -> None:
        for pick, raw in enumerate(logits, first):
            is_live = batch.pick_seats[pick] >= 0
            batch.outputs.sampled[pick] = sampling.sample(raw, batch, pick) if is_live else NO_TOKEN

    def score(self, logits: Tensor, tokens: Ints, counts: Ints, scores: Scores) -> None:
        sampling.score(logits, tokens, counts, scores, normalises=True)

    def sample_processed(self, logits: Tensor, batch: ForwardBatch, first: int = 0) -> Tensor:
        processed = torch.full(logits.shape, DROPPED)
        for pick, (raw, own) in enumerate(zip(logits, processed, strict=True), first):
            is_live = batch.pick_seats[pick] >= 0
            batch.outputs.sampled[pick] = sampling.sample(raw, batch, pick, own) if is_live else NO_TOKEN
        return processed

    def score_logits(self, logits: Tensor, tokens: Ints, counts: Ints, scores: Scores) -> None:
        sampling.score(logits, tokens, counts, scores, normalises=False)

    def accept(self, batch: ForwardBatch) -> None:
        accept(batch)

    def append_drafts(self, batch: ForwardBatch) -> None:
        append_drafts(batch)

    def match_ngrams(self, batch: ForwardBatch, shortest: int, longest: int) -> None:
        match_ngrams(batch, shortest, longest)

    def flush(self) -> None:
        pass

    def upload(self, values: Floats) -> Tensor:
        return torch.tensor(values)

    def download(self, x: Tensor) -> Floats:
        return x.numpy().copy()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            is_refused = any(words in str(error) for words in OUT_OF_MEMORY_WORDS)
            if is_refused or isinstance(error, torch.OutOfMemoryError):
                raise MemoryError(str(error)) from error
            raise
