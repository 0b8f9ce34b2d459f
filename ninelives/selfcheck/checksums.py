"""Checks a backend's checksums: they must hold for what a step wrote, and fail for what it did not."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from ninelives.kernels.buffers import BatchLimits
from ninelives.kernels.checksums import cell_labels
from ninelives.kernels.compare import Disagreement
from ninelives.kernels.interface import Kernels
from ninelives.selfcheck.attention import cache_shape, options_for, qkv_width
from ninelives.selfcheck.batches import Batches, Span
from ninelives.selfcheck.noise import delta_weights, noise
from ninelives.specs.model import AttentionSpec
from ninelives.specs.worker import WorkerSpec

_LAYERS = 3
_PAGES = [2, 0, 1]


def check_checksums(spec: WorkerSpec, kernels: Kernels[Any]) -> None:
    """Raises Disagreement, or whatever a kernel raises."""
    length = len(_PAGES) * spec.page_size
    limits = BatchLimits(
        seats=2,
        tokens=length,
        length=length,
        page_size=spec.page_size,
        vocab_size=spec.model.vocab_size,
        drafts=0,
        logprobs=0,
        has_saves=True,
    )
    with kernels.guard():
        batches = Batches(kernels, limits)
        for group in spec.local.attention_groups:
            _check_cells(spec, group, batches)
        if spec.local.recurrent.layers:
            _check_slots(spec, batches)


def _check_cells(spec: WorkerSpec, group: AttentionSpec, batches: Batches) -> None:
    kernels, length = batches.kernels, len(_PAGES) * spec.page_size
    cache = kernels.kv_cache(cache_shape(spec, group, num_layers=_LAYERS, num_pages=len(_PAGES)))
    width, options = qkv_width(group), options_for(kernels, spec, group)
    tokens, middle = [7 * at % spec.model.vocab_size for at in range(length)], length // 2

    def store(start: int, end: int, layers: range, seed: int) -> None:
        cache.plan(batch := batches.make([Span(start, end, _PAGES, tokens=tokens[:end])]))
        for layer in layers:
            cache.store(batch, layer, kernels.upload(noise(end - start, width, seed=seed + layer)), options)
        if len(layers) == _LAYERS:
            cache.write_checksums(batch)
        cache.read_labels([0])  # the next batch takes this one's arrays

    def wrong_cells() -> list[int]:
        return list(np.flatnonzero(cache.read_labels(_PAGES).ravel() != cell_labels(tokens)))

    store(0, middle, range(_LAYERS), 0)
    store(middle, length, range(_LAYERS), 10)
    if wrong_cells():
        raise Disagreement("a page that is sound fails its checksums")
    store(middle, middle + 1, range(_LAYERS - 1, _LAYERS), 20)
    if wrong_cells() != [middle]:
        raise Disagreement("a change to one cell is not found, or is found in others")
    cache.zero(_PAGES[-1:], spec.page_size - 1)
    if wrong_cells() != [middle, length - 1]:
        raise Disagreement("zeroing the end of a page changes other cells")


def _check_slots(spec: WorkerSpec, batches: Batches) -> None:
    kernels, shape = batches.kernels, replace(spec.local.recurrent, layers=(0, 1))
    pool, weights = kernels.state_pool(shape, 2, spec.dtype), delta_weights(kernels, shape)
    pool.initialise({0: -1, 1: -1})
    pool.write_checksums({0: 5, 1: 6})
    pool.plan(batch := batches.make([Span(0, 1, slot=1)]))
    pool.recur(batch, 1, weights, kernels.upload(noise(1, shape.input_width)))
    if (pool.read_labels([0, 1]) == [5, 6]).tolist() != [True, False]:
        raise Disagreement("a snapshot that is sound fails its checksum, or a changed one passes")
