"""The check of attention, for each cache group of one rank and with the options that its model uses."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ninelives.gpu.worker.caches import cache_shape_of
from ninelives.kernels.batch import Array, ForwardBatch, RopeAxes
from ninelives.kernels.buffers import BatchLimits
from ninelives.kernels.interface import AttentionOptions, CacheShape, Floats, Kernels
from ninelives.selfcheck.batches import Batches, Span, graph_shape, with_spans
from ninelives.selfcheck.encoders import rope_axes
from ninelives.selfcheck.noise import ROWS, Results, noise
from ninelives.specs.device import is_on_cuda
from ninelives.specs.model import AttentionSpec
from ninelives.specs.rounding import cdiv
from ninelives.specs.worker import WorkerSpec

MAX_WINDOW = 4096  # a longer one is tried at this length; no kernel is compiled for a window's length
_PADDED_ROWS, _DRAFTS = 4, 2
_SOFT_CAP = 1.5  # a model's own would leave scores of the usual size as they are
# Powers of two, so that both sides round the same values to FP8. The largest keys pass its range.
_K_SCALE, _V_SCALE = 2.0**-7, 0.5
_LOUD = 64  # times the usual size; among a window's many values, no other would be missed


def cache_shape(spec: WorkerSpec, group: AttentionSpec, *, num_layers: int, num_pages: int) -> CacheShape:
    shape = cache_shape_of(spec, group)
    return replace(shape, num_layers=num_layers, num_pages=num_pages, window=min(group.window, MAX_WINDOW))


def options_for(kernels: Kernels[Any], spec: WorkerSpec, group: AttentionSpec) -> AttentionOptions:
    """The heaviest sink outweighs a long row's keys together, so that it shows there too."""
    model = spec.model
    sinks = np.linspace(math.log(MAX_WINDOW), -1, group.num_heads, dtype=np.float32)
    return AttentionOptions(
        scale=0.8 * group.head_dim**-0.5,
        soft_cap=_SOFT_CAP if model.attention_soft_cap else 0.0,
        sinks=kernels.send(sinks) if model.attention_sinks else None,
        k_scale=_K_SCALE,
        v_scale=_V_SCALE,
        is_bidirectional=bool(model.vision and model.vision.is_bidirectional and group.window),
    )


def qkv_width(group: AttentionSpec) -> int:
    return (group.num_heads + 2 * group.num_kv_heads) * group.head_dim


def rope_table(kernels: Kernels[Any], spec: WorkerSpec, group: AttentionSpec, length: int) -> Array:
    """The spec gives the rotated width of the model's own heads alone. Other groups take it if it fits."""
    angles = noise(length, min(spec.model.rotary_dim or group.head_dim, group.head_dim) // 2, spread=3)
    return kernels.send(np.hstack([np.cos(angles), np.sin(angles)]))


def model_axes(kernels: Kernels[Any], spec: WorkerSpec, tokens: int) -> RopeAxes | None:
    return rope_axes(kernels, tokens, spec.model.vision.rope_axes if spec.model.vision else ())


def attention(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    for group in spec.local.attention_groups:
        yield from _from_the_start(kernels, spec, group)
        if group.window:
            yield from _past_the_window(kernels, spec, group)
        if options_for(kernels, spec, group).is_bidirectional:
            yield from _in_spans(kernels, spec, group)


def _in_spans(kernels: Kernels[Any], spec: WorkerSpec, group: AttentionSpec) -> Results:
    """A short row and a long one each have a span among their text."""
    long = 280 if is_on_cuda(spec.kernels) else 30
    visible_ends = [0, 4, 4, 4, 0, 0, 0, *[2 + long] * long, 0]
    yield _Rows(kernels, spec, group, long + 3).step(5, long + 3, visible_ends=visible_ends)


def _from_the_start(kernels: Kernels[Any], spec: WorkerSpec, group: AttentionSpec) -> Results:
    long = 1100 if is_on_cuda(spec.kernels) else 40
    rows = _Rows(kernels, spec, group, long + 12)
    yield from (rows.step(1, long), rows.step(3, 1), rows.step(1, 1), rows.step(1, 1, is_padded=True))
    if spec.speculation:
        yield rows.step(1, 2, is_padded=True)
    if spec.model.loads_mtp:
        yield rows.step(1, 1, skip_first=True)


def _past_the_window(kernels: Kernels[Any], spec: WorkerSpec, group: AttentionSpec) -> Results:
    """Before each step, the oldest key that a row may see gets a loud value, and all before it NaN."""
    window, width = min(group.window, MAX_WINDOW), qkv_width(group)
    gone = 300 if is_on_cuda(spec.kernels) else ROWS
    rows = _Rows(kernels, spec, group, gone + window + ROWS + _DRAFTS + 1)
    rows.store(gone, noise(window, width))
    rows.ends[1] = gone + window - 1
    for count, is_padded in ((ROWS, False), (1, False), (1 + _DRAFTS * bool(spec.speculation), True)):
        edge = np.full((1 + ROWS, width), np.nan, np.float32)
        edge[-1] = noise(width, seed=count)
        edge[-1, -group.num_kv_heads * group.head_dim :] *= _LOUD
        rows.store(rows.ends[1] + 1 - window - ROWS, edge)
        yield rows.step(1, count, is_padded=is_padded)


class _Rows:
    """Two leases in a pool that starts full of NaN, which must never reach a result."""

    def __init__(self, kernels: Kernels[Any], spec: WorkerSpec, group: AttentionSpec, length: int) -> None:
        """The first lease stays short, and the second may grow to `length`."""
        short, count = cdiv(16, spec.page_size), cdiv(length, spec.page_size)
        pages = np.random.default_rng(0).permutation(short + count).tolist()
        cells = (short + count) * spec.page_size
        limits = BatchLimits(
            seats=_PADDED_ROWS,
            tokens=cells,
            length=cells,
            page_size=spec.page_size,
            vocab_size=2,
            drafts=_DRAFTS if spec.speculation else 0,
        )
        self.ends = [0, 0]
        self._kernels, self._spec, self._group = kernels, spec, group
        self._pages, self._batches = [pages[:short], pages[short:]], Batches(kernels, limits)
        self._cache = kernels.kv_cache(cache_shape(spec, group, num_layers=2, num_pages=len(pages)))
        self._options = options_for(kernels, spec, group)
        self._is_shared = any(source in group.layers for _, source in spec.model.shared_kv)
        self._store(Span(0, cells, pages), np.full((cells, qkv_width(group)), np.nan, np.float32))

    def store(self, start: int, qkv: Floats) -> None:
        """Overwrite positions of the second lease."""
        self._store(Span(start, start + len(qkv), self._pages[1]), qkv)

    def step(
        self,
        *counts: int,
        is_padded: bool = False,
        skip_first: bool = False,
        visible_ends: Sequence[int] = (),
    ) -> Floats:
        """Return a layer's result, and under it that of a layer which shares its KV, if any does."""
        kernels = self._kernels
        group = self._group
        total = sum(counts)
        spans = [
            Span(end, end + new, pages, drafts=is_padded * (new - 1))
            for end, new, pages in zip(self.ends, counts, self._pages, strict=True)
        ]
        self.ends = [span.end for span in spans]
        self._cache.plan(batch := make_batch(self._batches, self._spec, spans, is_padded))
        if visible_ends:
            batch = with_spans(kernels, batch, visible_ends)
        options = replace(self._options, skip_first=skip_first)
        layers = [(qkv_width(group), options)]
        if self._is_shared:
            layers.append((group.num_heads * group.head_dim, replace(options, is_shared=True)))
        results = [
            self._cache.attend(batch, 1, kernels.upload(padded_noise(batch, total, width, self.ends[0])), own)
            for width, own in layers
        ]
        return np.vstack([kernels.download(y)[:total] for y in results])

    def _store(self, span: Span, qkv: Floats) -> None:
        self._cache.plan(batch := self._batches.make([span]))
        self._cache.store(batch, 1, self._kernels.upload(qkv), self._options)


def make_batch(batches: Batches, spec: WorkerSpec, spans: Sequence[Span], is_padded: bool) -> ForwardBatch:
    """Only a worker with graphs pads its steps."""
    padded = graph_shape(_PADDED_ROWS, max(span.drafts for span in spans))
    return batches.make(spans, padded if is_padded and spec.device.graph_sizes else None)


def padded_noise(batch: ForwardBatch, count: int, width: int, seed: int) -> Floats:
    return np.pad(noise(count, width, seed=seed), ((0, batch.shape.tokens - count), (0, 0)))
