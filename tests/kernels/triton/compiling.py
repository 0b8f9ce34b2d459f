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
from ninelives.kernels.batch import RopeAxes, Scores
from ninelives.kernels.encoders import EncoderShape
from ninelives.kernels.interface import AttentionOptions, CacheShape, DeltaWeights
from ninelives.kernels.memory import Fetched
from ninelives.kernels.scoring import sample_and_score
from ninelives.kernels.triton.backend import TritonKernels
from ninelives.kernels.triton.device import Chip
from ninelives.kernels.triton.staging import Stager
from ninelives.selfcheck.batches import Span, graph_shape
from ninelives.specs.model import RecurrentSpec
from tests.kernels.triton.compiling_projections import adapt, mix, project, read, rows_of
from tests.support.parity import CASES, Trial
from tests.support.parity.trial import open_batches

# An A100, an L40S, an H100 and a B200.
CHIPS = {
    80: Chip(108, 163 << 10, 80),
    89: Chip(142, 99 << 10, 89),
    90: Chip(132, 227 << 10, 90),
    100: Chip(148, 227 << 10, 100),
}


class Built(NamedTuple):
    kernel: str
    constants: str
    shared_bytes: int
    spilled_bytes: int  # of each thread
    has_tf32: bool
    products: tuple[str, ...]  # the kinds of tensor-core instruction
    is_fp8: bool


def declared_kernels():
    """Every Triton function of the backend that returns nothing, which is what a kernel does."""
    modules = [
        importlib.import_module(f"{package.__name__}.{module.name}")
        for module in pkgutil.iter_modules(package.__path__)
    ]
    functions = [one for module in modules for one in vars(module).values() if isinstance(one, JITFunction)]
    return {
        one.__name__
        for one in functions
        if one.fn.__annotations__["return"] is None and one.__name__[0] != "_"
    } - {"emit"}


def build(capability, dtype, *drives, spec=None):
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
        def launch(**options):
            assert min(grid) > 0 and max(grid[1:], default=1) < 2**16, (function, grid)
            compiled = function.warmup(grid=grid, **options)
            # One that needs more of Blackwell's tensor memory compiles too, and cannot be launched.
            assert (compiled.metadata.tmem_size or 0) <= 512, function
            if compiled.hash not in seen:
                seen.add(compiled.hash)
                builds[-1].append(_describe(function, options, compiled))

        return launch

    kernels = TritonKernels(dtype, torch.device("meta"), spec, chip=CHIPS[capability])
    with mock.patch.object(JITFunction, "__getitem__", launcher), mock.patch.object(Stager, "fetch", _zeros):
        for drive in drives:
            builds.append([])
            drive(kernels)
    return builds


def _zeros(stager, *tensors):
    return Fetched([torch.zeros(one.shape, dtype=one.dtype).numpy() for one in tensors])


def _describe(function, options, compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    constants = [options[param.name] for param in function.params if param.is_constexpr]
    dtypes = {
        str(arg.dtype).removeprefix("torch.") for arg in options.values() if isinstance(arg, torch.Tensor)
    }
    spilled = int(re.search(r"STACK:(\d+)", usage)[1])
    return Built(
        function.__name__,
        f"{constants} {sorted(dtypes)}",
        compiled.metadata.shared,
        spilled,
        "tf32" in compiled.asm["ptx"],
        tuple(sorted(set(re.findall(r"\b(wgmma|tcgen05|mma)\.(?:mma|sync)", compiled.asm["ptx"])))),
        bool(re.search(r"mma\S*(e4m3|f8f6f4)", compiled.asm["ptx"])),
    )


def make_batch(kernels, step, vocab=2, start=0, padded=None):
    """A row of two to seven tokens has drafts."""
    sizes = {"seats": 256, "tokens": 8192 + 256, "length": 262144, "vocab_size": vocab, "logprobs": 20}
    spans = [
        Span(start, start + count, slot=slot, drafts=(count - 1) * (count < 8))
        for slot, count in enumerate(step)
    ]
    return open_batches(kernels, drafts=3, has_saves=True, **sizes).make(spans, padded)


def attend(kernels, heads, kv_heads, dim, rotary, counts, start=1000, padded=None, cached=None, **options):
    """`cached` has more fields of the cache's shape."""
    sizes = {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": dim, "dtype": _dtype(kernels)}
    sizes |= cached or {}
    cache = kernels.kv_cache(CacheShape(num_layers=2, num_pages=1 << 20, page_size=16, **sizes))
    norm = kernels.head_norm(np.ones((heads + kv_heads, dim), np.float32), 1e-6)
    table = kernels.zeros((262144, rotary), np.float32)
    for layer, step in enumerate(counts):
        cache.plan(batch := make_batch(kernels, step, start=start, padded=padded))
        projected = rows_of(kernels, batch.shape.tokens, 2 * (heads + kv_heads) * dim)
        x = norm(kernels.columns(projected, np.arange((heads + 2 * kv_heads) * dim)))
        x = kernels.rope(x, batch.positions, table, heads + kv_heads, dim)
        own = AttentionOptions(scale=1 / (1 + layer), skip_first=bool(layer % 2), **options)
        y = cache.attend(batch, layer % 2, x, own)
        read(kernels, kernels.sigmoid_gate(y, kernels.columns(projected, np.arange(heads * dim))))
        bounds = np.arange(1 + batch.shape.rows, dtype=np.int32)
        cache.list_pages(batch, bounds, bounds[1:])
        cache.write_checksums(batch)
        cache.read_labels(range(len(step)))


def recur(kernels, heads, layers, counts, padded=None):
    shape = RecurrentSpec(
        layers=tuple(range(layers)), key_heads=16, value_heads=heads, key_dim=128, value_dim=128, taps=4
    )
    pool, width = kernels.state_pool(shape, 512, _dtype(kernels)), shape.channels + heads * 130
    small = {"taps": (4, shape.channels), "decay": (2, heads), "gain": (1, 128)}
    weights = DeltaWeights(
        eps=1e-6, **{name: rows_of(kernels, *small[name], dtype=torch.float32) for name in small}
    )
    for layer, step in enumerate(counts):
        pool.plan(batch := make_batch(kernels, step, padded=padded))
        pool.recur(batch, layer, weights, rows_of(kernels, batch.shape.tokens, width))
        if batch.shape.drafts:
            pool.commit(batch)
        pool.write_checksums({len(step): layer})


def pick(kernels, hidden, vocab, step, padded=None):
    """All that a step with drafts does around its layers, with the picks in slices of four."""
    batch = make_batch(kernels, step, vocab, padded=padded)
    x = kernels.add(*[rows_of(kernels, batch.shape.tokens, hidden)] * 2)
    x = read(kernels, kernels.rms_norm(np.ones(hidden, np.float32), 1e-6)(x))
    kernels.flag_non_finite(kernels.sigmoid_gate(x, rows_of(kernels, len(x), 1)), batch)
    for ahead in range(batch.shape.drafts):
        kernels.prepare(batch.draft, ahead)
        kernels.append_drafts(batch.draft)
    for first in range(0, batch.shape.picks, 4):
        picks = slice(first, min(first + 4, batch.shape.picks))
        logits = rows_of(kernels, len(kernels.take(x, batch.inputs.picks[picks])), vocab)
        kernels.sample(logits, batch, first)
        scores = Scores(*(array[picks] for array in batch.scores))
        kernels.score(logits, batch.outputs.sampled[picks], batch.inputs.logprobs[picks], scores)
        sample_and_score(kernels, "processed_logits", logits, batch, picks)
    kernels.accept(batch)
    kernels.put(x, batch.save_slots, x)
    kernels.match_ngrams(batch, len(step), 16 * len(step))


def _dtype(kernels):
    return str(kernels.dtype).removeprefix("torch.")


def qwen3_8b(kernels):
    attend(kernels, 32, 8, 128, 128, [[1], [2048]])
    project(kernels, "fp8", 4096, 12288, [1, 32, 2048])
    project(kernels, "int4", 4096, 12288, [1, 2048])
    project(kernels, "sliced", 4096, 1536, [1])
    adapt(kernels, 4096, 12288, [32])
    pick(kernels, 4096, 151936, [1])


def qwen3_30b_a3b(kernels):
    """In act-order, and on one of eight ranks, where an expert is 96 wide."""
    mix(kernels, "act-order", 2048, 768, 128, 8, [1])
    mix(kernels, "fp8", 2048, 96, 128, 8, [1], group=32)


def qwen3_5_35b_a3b(kernels):
    attend(kernels, 16, 2, 256, 64, [[1], [4], [2048]])
    recur(kernels, 32, 30, [[1], [4], [2048], [4, 2048]])
    mix(kernels, "bf16", 2048, 512, 256, 8, [1, 1024, 8192])
    mix(kernels, "fp8", 2048, 512, 256, 8, [1, 1024])
    pick(kernels, 2048, 248320, [2])


def qwen3_5_397b_a17b(kernels):
    attend(kernels, 32, 2, 256, 64, [[1]])
    mix(kernels, "int4", 4096, 1024, 512, 10, [1])


def gemma4_31b(kernels):
    """Its full layers with an FP8 cache, and what lies around its blocks."""
    attend(kernels, 32, 4, 512, 128, [[1], [2048]], cached={"dtype": "float8_e4m3fn"})
    x, norm = rows_of(kernels, 1, 5376), kernels.rms_norm(np.ones(5376, np.float32), 1e-6)
    read(kernels, kernels.activate(kernels.scale(norm(x), 1, add=x), x, "gelu_tanh"))
    kernels.as_tensor(kernels.soft_cap(kernels.scale(x, 2), 30))


def gpt_oss(kernels, counts=([1], [2048]), window=128):
    """With a soft cap too, which it does not have."""
    sinks = rows_of(kernels, 64, dtype=torch.float32)
    attend(kernels, 64, 8, 64, 64, counts, cached={"window": window}, sinks=sinks, soft_cap=window / 2)


def encode(kernels, heads, dim, lengths):
    """A block of a tower, and what follows the last."""
    shape = EncoderShape(num_heads=heads, num_kv_heads=heads, head_dim=dim, dtype=_dtype(kernels))
    kv, count, ones = kernels.encoder_kv(shape, lengths), sum(lengths), np.ones(heads * dim, np.float32)
    axes = RopeAxes(
        kernels.zeros((count + 1, 3), np.int32)[count % 2 :], kernels.zeros((dim // 2,), np.int32)
    )
    positions, table = kernels.zeros((count + 1,), np.int32)[count % 2 :], kernels.zeros((9, dim), np.float32)
    qkv = kernels.rope(rows_of(kernels, count, 3 * heads * dim), positions, table, 2 * heads, dim, axes)
    kv.store(0, qkv)
    x = kernels.layer_norm(ones, ones, 1e-6)(kernels.add(*[kv.attend(0, qkv, 0.1)] * 2))
    kernels.mean_rows(kernels.gelu(kernels.clamp(x, -1, 1), is_exact=True), lengths)


def vision(kernels):
    """Qwen3.5's largest tower, and a window layer in which the tokens of a span see one another."""
    encode(kernels, 16, 72, [1024])
    attend(kernels, 8, 4, 256, 256, [[2048]], cached={"window": 512}, is_bidirectional=True)


def other_steps(kernels):
    """Other lengths, batch sizes and layers of models that have run, in tiles of the same heights."""
    attend(kernels, 16, 2, 256, 64, [[1] * 16, [1] * 255, [3, 1, 2], [17, 1, 8191], [16] * 3], start=16)
    attend(kernels, 16, 2, 256, 64, [[4, 4]], start=200000, padded=graph_shape(3, 3))
    encode(kernels, 16, 72, [47376, 1])
    gpt_oss(kernels, [[1] * 16, [999]], window=4097)
    recur(kernels, 32, 30, [[4, 1]], graph_shape(3, 3))
    recur(kernels, 32, 30, [[1] * 16, [2, 1], [65, 9, 1000], [3, 200], [64], [4] * 256])
    mix(kernels, "fp8", 2048, 512, 256, 8, [257, 1000])
    project(kernels, "fp8", 4096, 12288, [17, 64, 1025, 8191])
    adapt(kernels, 4096, 12288, [17, 64], slots=1)
    for step in ([1], [1] * 16, [4, 1, 3, 2000]):
        pick(kernels, 2048, 248320, step)
    pick(kernels, 2048, 248320, [2], graph_shape(5, 3))


def wide_floats(kernels):
    """The largest tiles of a model in float32."""
    attend(kernels, 16, 2, 256, 64, [[4], [2048]])
    attend(kernels, 16, 1, 512, 128, [[4], [2048]])
    recur(kernels, 32, 30, [[2048]])
    encode(kernels, 2, 128, [1024])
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
        "encoder attention (1, 1, 6)",
        "encoder rows of 1",
        "short spans (1, 1, 1, 1, 1)",
        "long spans (2, 4, 21, 37, 4)",
        "sampling from 1",
        "scores of 1",
        "steps with one draft",
    ):
        CASES[name](_Unjudged(kernels, _dtype(kernels)))
