"""Compiles the launches that the backend makes at real models' shapes, for a chip that is not there.

Tensors lie on torch's meta device, and each launch stops after Triton's own specialisation and compilation.
"""

import importlib
import pkgutil
import re
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from ninelives.kernels import triton as package
from ninelives.kernels.draw import SamplingRow
from ninelives.kernels.interface import CacheShape, DeltaWeights, Span
from ninelives.kernels.triton.backend import TritonKernels
from ninelives.kernels.triton.device import Chip
from ninelives.kernels.triton.staging import Padding, Stager
from ninelives.specs.model import RecurrentSpec
from tests.kernels.triton.compiling_projections import mix, project, rows_of
from tests.support.parity import CASES, Trial

# An A100, an L40S, an H100 and a B200.
CHIPS = {
    80: Chip(108, 163 << 10),
    89: Chip(142, 99 << 10),
    90: Chip(132, 227 << 10),
    100: Chip(148, 227 << 10),
}
PAGES = np.arange(1 << 14)


class Built(NamedTuple):
    kernel: str
    constants: str
    shared_bytes: int
    spilled_bytes: int  # of each thread
    has_tf32: bool


def declared_kernels():
    """Every Triton function of the backend that returns nothing, which is what a kernel does."""
    modules = [
        importlib.import_module(f"{package.__name__}.{module.name}")
        for module in pkgutil.iter_modules(package.__path__)
    ]
    functions = [one for module in modules for one in vars(module).values() if isinstance(one, JITFunction)]
    return {one.__name__ for one in functions if one.fn.__annotations__["return"] is None}


def build(capability, dtype, *drives):
    """Return what each of `drives` compiles that none before it did."""
    target, seen, builds = GPUTarget("cuda", capability, 32), set(), []
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: target,
        )
    )

    def launcher(function, grid):
        def launch(*args, **options):
            assert min(grid) > 0 and max(grid[1:], default=1) < 2**16, (function, grid)
            compiled = function.warmup(*args, grid=grid, **options)
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                builds[-1].append(_describe(function, args, compiled))

        return launch

    kernels = TritonKernels(dtype, torch.device("meta"), chip=CHIPS[capability])
    with mock.patch.object(JITFunction, "__getitem__", launcher), mock.patch.object(Stager, "fetch", _zeros):
        for drive in drives:
            builds.append([])
            drive(kernels)
    return builds


def _zeros(stager, *tensors):
    return lambda: [torch.zeros(one.shape, dtype=one.dtype).numpy() for one in tensors]


def _describe(function, args, compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    constants = [arg for param, arg in zip(function.params, args, strict=True) if param.is_constexpr]
    dtypes = {str(arg.dtype).removeprefix("torch.") for arg in args if isinstance(arg, torch.Tensor)}
    spilled = int(re.search(r"STACK:(\d+)", usage)[1])
    return Built(
        function.__name__,
        f"{constants} {sorted(dtypes)}",
        compiled.metadata.shared,
        spilled,
        "tf32" in compiled.asm["ptx"],
    )


def attend(kernels, heads, kv_heads, dim, rotary, counts, start=1000):
    sizes = {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": dim, "page_size": 16}
    cache = kernels.kv_cache(CacheShape(num_layers=2, num_pages=1 << 20, dtype=_dtype(kernels), **sizes))
    norm = kernels.head_norm(np.ones((heads + kv_heads, dim), np.float32), 1e-6)
    for layer, step in enumerate(counts):
        angles = np.zeros((sum(step), rotary // 2), np.float32)
        x = kernels.rope(angles, angles, heads + kv_heads, dim)(
            norm(rows_of(kernels, sum(step), (heads + 2 * kv_heads) * dim))
        )
        spans = [Span(start, start + count, PAGES) for count in step]
        y = cache.attention(spans, skip_first=bool(layer % 2))(layer % 2, x)
        kernels.sigmoid_gate(y, y)


def recur(kernels, heads, layers, counts):
    shape = RecurrentSpec(
        layers=tuple(range(layers)), key_heads=16, value_heads=heads, key_dim=128, value_dim=128, taps=4
    )
    pool, width = kernels.state_pool(shape, 512, _dtype(kernels)), shape.channels + heads * 130
    small = {"taps": (4, shape.channels), "decay": (2, heads), "gain": (1, 128)}
    weights = DeltaWeights(
        eps=1e-6, **{name: rows_of(kernels, *small[name], dtype=torch.float32) for name in small}
    )
    for layer, step in enumerate(counts):
        spans = [Span(0, count, PAGES, slot, is_tentative=1 < count < 8) for slot, count in enumerate(step)]
        pool.recurrence(spans)(layer, weights, rows_of(kernels, sum(step), width))
        pool.commit([Span(0, 1, PAGES, span.slot) for span in spans if span.is_tentative])


def pick(kernels, hidden, vocab, rows):
    x, logits, ids = rows_of(kernels, rows, hidden), rows_of(kernels, rows, vocab), np.arange(rows)
    kernels.finite(kernels.rms_norm(np.ones(hidden, np.float32), 1e-6)(x))
    kernels.sigmoid_gate(x, rows_of(kernels, rows, 1))
    draw = SamplingRow(key=1, top_k=rows, top_p=0.9, seen_ids=ids, seen_counts=ids)
    kernels.score(logits, kernels.sample(logits, [draw] * rows), ids + 1)


def _dtype(kernels):
    return str(kernels.dtype).removeprefix("torch.")


def qwen3_8b(kernels):
    attend(kernels, 32, 8, 128, 128, [[1], [2048]])
    project(kernels, "fp8", 4096, 12288, [1, 32, 2048])
    project(kernels, "int4", 4096, 12288, [1, 2048])
    project(kernels, "sliced", 4096, 1536, [1])
    pick(kernels, 4096, 151936, 1)


def qwen3_30b_a3b(kernels):
    """In act-order, and on one of eight ranks, where an expert is 96 wide."""
    mix(kernels, "act-order", 2048, 768, 128, 8, [1])
    mix(kernels, "fp8", 2048, 96, 128, 8, [1], group=32)


def qwen3_5_35b_a3b(kernels):
    attend(kernels, 16, 2, 256, 64, [[1], [4], [2048]])
    recur(kernels, 32, 30, [[1], [4], [2048]])
    mix(kernels, "bf16", 2048, 512, 256, 8, [1, 1024, 8192])
    mix(kernels, "fp8", 2048, 512, 256, 8, [1, 1024])
    pick(kernels, 2048, 248320, 1)


def qwen3_5_397b_a17b(kernels):
    attend(kernels, 32, 2, 256, 64, [[1]])
    mix(kernels, "int4", 4096, 1024, 512, 10, [1])


def other_steps(kernels):
    """Other lengths, batch sizes and layers of models that have run, in tiles of the same heights."""
    attend(kernels, 16, 2, 256, 64, [[1] * 16, [1] * 255, [3, 1, 2], [17, 1, 8191], [16] * 3], start=16)
    with kernels.stager.padded(Padding(tokens=8, spans=2, span_tokens=4, length=262144)):
        attend(kernels, 16, 2, 256, 64, [[4, 4]], start=200000)
    recur(kernels, 32, 30, [[1] * 16, [2, 1], [65, 3, 1000], [64], [4] * 256])
    mix(kernels, "fp8", 2048, 512, 256, 8, [2, 1000])
    project(kernels, "fp8", 4096, 12288, [3, 16, 17, 8191])
    pick(kernels, 2048, 248320, 16)


def wide_floats(kernels):
    """The largest tiles of a model in float32."""
    attend(kernels, 16, 2, 256, 64, [[4], [2048]])
    recur(kernels, 32, 30, [[2048]])
    project(kernels, "fp8", 4096, 12288, [2048])


class _Unjudged(Trial):
    def both(self, compute):
        compute(self.kernels)
        return (compute(self.reference),) * 2


def odd_shapes(kernels):
    """Triton makes a constant of an argument that is 1, and lays tiny tiles out in ways of their own."""
    for name in (
        "rows of 1",
        "projections: int4 in odd groups",
        "experts in act-order",
        "attention (1, 1, 1, 2)",
        "short spans (1, 1, 1, 1, 1)",
        "long spans (2, 4, 21, 37, 4)",
        "sampling from 1",
        "scores of 1",
    ):
        CASES[name](_Unjudged(kernels, _dtype(kernels)))
