"""Checks the chains of operations that the Triton kernels run as one launch, as this model calls them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from ninelives.kernels.buffers import BatchLimits
from ninelives.kernels.compare import Disagreement, require_close
from ninelives.kernels.interface import Kernels
from ninelives.kernels.triton.backend import TritonKernels
from ninelives.kernels.triton.rowwise import fp8_of
from ninelives.selfcheck.attention import cache_shape, model_axes, options_for, qkv_width, rope_table
from ninelives.selfcheck.batches import Batches, Span
from ninelives.selfcheck.noise import ROWS, gains, noise
from ninelives.selfcheck.shapes import input_group
from ninelives.specs.device import is_on_cuda
from ninelives.specs.model import AttentionSpec, Dtype
from ninelives.specs.rounding import cdiv
from ninelives.specs.worker import WorkerSpec

_GPU_CONTEXT = 4500  # the stripes of keys then come round to the first split again

_Chain = Callable[[Any], Any]


def check_fusions(spec: WorkerSpec, kernels: TritonKernels, reference: Kernels[Any]) -> None:
    """Raises Disagreement. FP8 codes must be those that a launch of their own gives."""
    device = kernels.context
    group = input_group(spec) if device.has_fp8_arithmetic else 0
    with kernels.guard():
        for chain, precision in _chains(spec, kernels, reference):
            ours = chain(kernels)
            if group and ours.shape[1] % group == 0:
                fused = fp8_of(device, ours, group)
                apart = fp8_of(device, kernels.as_tensor(ours), group)
                pairs = ((fused.codes.float(), apart.codes.float()), (fused.scales.T, apart.scales.T))
                if not all(one[: len(ours)].equal(other[: len(ours)]) for one, other in pairs):
                    raise Disagreement("it quantises otherwise than a launch of its own")
            require_close(kernels.download(ours), reference.download(chain(reference)), precision)
        if device.counters.any():
            raise Disagreement("it leaves a counter that is not 0")


def _chains(
    spec: WorkerSpec, kernels: TritonKernels, reference: Kernels[Any]
) -> Iterator[tuple[_Chain, Dtype]]:
    """Each with the type whose rounding it is allowed.

    The last bit of a rotated key may move its FP8 code, and a few such codes cost less than bfloat16 does.
    """
    model = spec.local
    x, residual = (noise(ROWS, model.hidden_size, seed=seed) for seed in range(2))

    def norm(k: Any) -> Any:
        total = k.add(k.upload(x), k.upload(residual)) if k is kernels else k.upload(x + residual)
        return k.rms_norm(gains(model.hidden_size), model.norm_eps)(total)

    yield norm, spec.dtype
    yield (lambda k: k.scale(norm(k), 0.7, k.upload(x))), spec.dtype
    for group in model.attention_groups:
        for chain in _attention(spec, group, (kernels, reference)):
            yield chain, "bfloat16" if group.dtype == "float8_e4m3fn" else spec.dtype


def _attention(spec: WorkerSpec, group: AttentionSpec, backends: tuple[Any, ...]) -> Iterator[_Chain]:
    """A long context is read by a decode step, and then by a chunk of a prompt.

    The chunk's columns are rearranged and its values normed, as a family may do whatever its spec says.
    """
    model, context = spec.local, _GPU_CONTEXT if is_on_cuda(spec.kernels) else 5
    heads, dim, length = group.num_heads + group.num_kv_heads, group.head_dim, context + 1 + ROWS
    width, pages = qkv_width(group), range(cdiv(length, spec.page_size))
    shape = cache_shape(spec, group, num_layers=1, num_pages=len(pages))
    limits = BatchLimits(seats=1, tokens=length, length=length, page_size=spec.page_size, vocab_size=2)
    caches = {k: k.kv_cache(shape) for k in backends}
    batches = {k: Batches(k, limits) for k in backends}
    earlier, options = noise(context, width), {k: options_for(k, spec, group) for k in backends}
    columns = np.random.default_rng(0).permutation(width + group.num_heads * dim * model.attention_gate)
    for k in backends:
        caches[k].store(batches[k].make([Span(0, context, pages)]), 0, k.upload(earlier), options[k])

    def attend(span: Span, is_rearranged: bool, k: Any) -> Any:
        caches[k].plan(batch := batches[k].make([span]))
        projected = k.upload(noise(span.end - span.start, len(columns), seed=1))
        qkv = k.columns(projected, columns[:width]) if model.attention_gate or is_rearranged else projected
        if model.qk_norm:
            normed = heads + group.num_kv_heads * is_rearranged
            qkv = k.head_norm(gains(normed, dim), model.norm_eps)(qkv)
        qkv = k.rope(
            qkv,
            batch.positions,
            rope_table(k, spec, group, length),
            heads,
            dim,
            model_axes(k, spec, batch.shape.tokens),
        )
        y = caches[k].attend(batch, 0, qkv, options[k])
        return k.sigmoid_gate(y, k.columns(projected, columns[width:])) if model.attention_gate else y

    yield partial(attend, Span(context, context + 1, pages), False)
    yield partial(attend, Span(context + 1, length, pages), True)
