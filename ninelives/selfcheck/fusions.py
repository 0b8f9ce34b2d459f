"""Checks the chains of operations that the Triton kernels run as one launch, as this model calls them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ninelives.kernels.buffers import BatchLimits
from ninelives.kernels.compare import Disagreement, require_close
from ninelives.kernels.interface import AttentionOptions, CacheShape, Kernels
from ninelives.kernels.triton.backend import TritonKernels
from ninelives.kernels.triton.rowwise import fp8_of
from ninelives.selfcheck.batches import Batches, Span
from ninelives.selfcheck.noise import ROWS, noise
from ninelives.selfcheck.shapes import input_group
from ninelives.specs.device import is_on_cuda
from ninelives.specs.model import AttentionSpec
from ninelives.specs.worker import WorkerSpec

_GPU_CONTEXT = 4500  # the stripes of keys then come round to the first split again

_Chain = Callable[[Any], Any]


def check_fusions(spec: WorkerSpec, kernels: TritonKernels, reference: Kernels[Any]) -> None:
    """Raises Disagreement. FP8 codes must be those that a launch of their own gives."""
    device = kernels.context
    group = input_group(spec) if device.has_fp8_arithmetic else 0
    with kernels.guard():
        for chain in _chains(spec, kernels, reference):
            ours = chain(kernels)
            if group and ours.shape[1] % group == 0:
                fused, apart = fp8_of(device, ours, group), fp8_of(device, kernels.as_tensor(ours), group)
                pairs = ((fused.codes.float(), apart.codes.float()), (fused.scales.T, apart.scales.T))
                if not all(one[: len(ours)].equal(other[: len(ours)]) for one, other in pairs):
                    raise Disagreement("it quantises otherwise than a launch of its own")
            require_close(kernels.download(ours), reference.download(chain(reference)), spec.dtype)
        if device.counters.any():
            raise Disagreement("it leaves a counter that is not 0")


def _chains(spec: WorkerSpec, kernels: TritonKernels, reference: Kernels[Any]) -> Iterator[_Chain]:
    model = spec.local
    x, residual = (noise(ROWS, model.hidden_size, seed=seed) for seed in range(2))

    def norm(k: Any) -> Any:
        total = k.add(k.upload(x), k.upload(residual)) if k is kernels else k.upload(x + residual)
        return k.rms_norm(1 + noise(model.hidden_size, spread=0.25), model.norm_eps)(total)

    yield norm
    for group in model.attention_groups:
        yield from _attention(spec, group, (kernels, reference))


def _attention(spec: WorkerSpec, group: AttentionSpec, backends: tuple[Any, ...]) -> Iterator[_Chain]:
    """A long context is read by a decode step, and then by a chunk of a prompt."""
    model, context = spec.local, _GPU_CONTEXT if is_on_cuda(spec.kernels) else 5
    heads, dim, length = group.num_heads + group.num_kv_heads, group.head_dim, context + 1 + ROWS
    width, pages = (heads + group.num_kv_heads) * dim, range(-(-length // spec.page_size))
    sizes = {name: getattr(group, name) for name in ("num_heads", "num_kv_heads", "head_dim")}
    shape = CacheShape(
        num_layers=1, page_size=spec.page_size, num_pages=len(pages), dtype=group.dtype or spec.dtype, **sizes
    )
    limits = BatchLimits(seats=1, tokens=length, length=length, page_size=spec.page_size, vocab_size=2)
    caches, batches = {k: k.kv_cache(shape) for k in backends}, {k: Batches(k, limits) for k in backends}
    earlier, angles = noise(context, width), noise(length, model.rotary_dim // 2, spread=3)
    columns = np.random.default_rng(0).permutation(width + group.num_heads * dim * model.attention_gate)
    for k in backends:
        caches[k].store(
            batches[k].make([Span(0, context, pages)]), 0, k.upload(earlier), AttentionOptions(scale=1)
        )

    def attend(span: Span, k: Any) -> Any:
        caches[k].plan(batch := batches[k].make([span]))
        projected = k.upload(noise(span.end - span.start, len(columns), seed=1))
        qkv = k.columns(projected, columns[:width]) if model.attention_gate else projected
        if model.qk_norm:
            qkv = k.head_norm(1 + noise(heads, dim, spread=0.25), model.norm_eps)(qkv)
        qkv = k.rope(qkv, batch.positions, k.send(np.hstack([np.cos(angles), np.sin(angles)])), heads, dim)
        y = caches[k].attend(batch, 0, qkv, AttentionOptions(scale=dim**-0.5))
        return k.sigmoid_gate(y, k.columns(projected, columns[width:])) if model.attention_gate else y

    for span in (Span(context, context + 1, pages), Span(context + 1, length, pages)):
        yield partial(attend, span)
