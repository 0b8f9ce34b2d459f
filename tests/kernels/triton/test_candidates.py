"""Every candidate gives the reference's results, and each library call binds against the installed torch.

Where torch has only a CUDA kernel, its own checks run on tensors that have no values, and plain torch then
computes what its documentation says.
"""

import contextlib
import inspect
import math
from unittest import mock

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.nn.attention import varlen
from torch.utils._pytree import tree_map_only

from ninelives.kernels.interface import AttentionOptions, CacheShape
from ninelives.kernels.projections import Expert, ExpertBiases, Routing
from ninelives.kernels.reference import ReferenceKernels
from ninelives.kernels.triton.libraries import FlashAttention
from ninelives.selfcheck.batches import Span
from ninelives.selfcheck.trials import Trials
from ninelives.specs.tuning import TUNED_ROWS, fewest_rows
from tests.gpu.worker.driving import worker_spec
from tests.kernels.triton.interpreted import open_trial, true_floats
from tests.kernels.triton.quantised_weights import FP4_TYPES, quantised
from tests.support.parity.pools import Caches
from tests.support.parity.trial import open_batches
from tests.support.parity.weights import stored, weight
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.slow

HAS_PAGES = "block_table" in inspect.signature(varlen.varlen_attn).parameters


def bound(real, compute):
    def call(*arguments, **options):
        with FakeTensorMode():
            fake = tree_map_only(
                torch.Tensor,
                lambda one: torch.empty_strided(one.shape, one.stride(), dtype=one.dtype, device="meta"),
                (arguments, options),
            )
            promised = real(*fake[0], **fake[1])
        result = compute(*arguments, **options)
        assert (result.shape, result.dtype) == (promised.shape, promised.dtype)
        return result

    call.__signature__ = inspect.signature(real) if inspect.isfunction(real) else None
    return call


def scaled_mm(a, b, *, scale_a, scale_b, output_dtype, **recipes):
    assert len(a) % 4 == 0 and (scale_a.stride(0), scale_b.stride(0), b.stride(0)) == (1, 1, 1)
    weights = b.float() * scale_b.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return ((a.float() * scale_a.repeat_interleave(128, 1)) @ weights).to(output_dtype)


def pack_int4(pairs, tiles):
    return pairs.contiguous().view(torch.int32).view(len(pairs) // 8, -1, 32, tiles // 2)


def int4_mm(x, packed, group, scales):
    """torch's kernel for the CPU takes the same scales, and the codes one to an integer."""
    pairs = packed.view(torch.uint8).view(8 * len(packed), -1).int()
    codes = torch.stack([pairs >> 4, pairs & 15], 2).flatten(1)
    return torch._weight_int4pack_mm_for_cpu(
        x, torch._convert_weight_to_int4pack_for_cpu(codes, 8), group, scales
    )


def paged_attention(q, k, v, *, cu_seq_q, max_q, max_k, scale, window_size, seqused_k, block_table, **_):
    assert window_size == (-1, 0) and max_q >= cu_seq_q.diff().max() and max_k >= seqused_k.max()
    results = []
    for own, pages, length in zip(q.split(cu_seq_q.diff().tolist()), block_table, seqused_k, strict=True):
        keys, values = (
            pool[pages.long()].flatten(0, 1)[:length].float().repeat_interleave(q.shape[1] // k.shape[2], 1)
            for pool in (k, v)
        )
        is_ahead = torch.arange(length) > torch.arange(length - len(own), length)[:, None]
        scores = (torch.einsum("qhd,khd->hqk", own.float(), keys) * scale).masked_fill(is_ahead, -math.inf)
        results.append(torch.einsum("hqk,khd->qhd", scores.softmax(2), values))
    return torch.cat(results).to(q.dtype)


@contextlib.contextmanager
def cuda_only_kernels():
    kernels = [
        (functional, "scaled_mm", scaled_mm),
        (torch, "_convert_weight_to_int4pack", pack_int4),
        (torch, "_weight_int4pack_mm", int4_mm),
        (varlen, "varlen_attn", paged_attention),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, compute in kernels:
            stack.enter_context(mock.patch.object(owner, name, bound(getattr(owner, name), compute)))
        yield stack.enter_context(true_floats())


def distinct(candidates):
    """Each kernel once, at the fewest rows that it is offered for."""
    return list({one.kernel: one for one in reversed(candidates)}.values())


def try_products(form, out_features, in_features):
    trial = open_trial("bfloat16", 90)
    weights = [weight(trial, form, out_features, in_features) for _ in range(2)]
    biases = [stored(trial, trial.noise(out_features)) for _ in weights]
    with cuda_only_kernels():
        candidates = distinct(trial.kernels.linear(weights, biases).candidates())
        for candidate in candidates:
            trial.kernels.choose([candidate])
            x, add = (
                trial.noise(fewest_rows(candidate.rows), width) for width in (in_features, 2 * out_features)
            )
            trial.agree(
                candidate.kernel,
                lambda k, x=x, add=add: k.linear(weights, biases)(k.upload(x), k.upload(add)),
            )
    return [one.kernel for one in candidates]


@pytest.mark.parametrize(
    ("form", "sizes", "library"),
    [
        ("plain", (37, 300), "cuBLAS"),
        ("w8a8", (128, 512), "torch scaled_mm"),
        ("asymmetric", (32, 256), "torch int4"),
    ],
)
def test_products(interpret, form, sizes, library):
    kernels = interpret(try_products, form, *sizes)
    assert library in kernels and len(kernels) > 5


def try_experts():
    trial, shapes = open_trial("bfloat16", 90), [(24, 40), (24, 40), (40, 24)]
    weights = [Expert(*(weight(trial, "plain", *shape) for shape in shapes)) for _ in range(3)]

    def load(kernels):
        return kernels.experts(weights, Routing(2, "softmax", True), "silu", 1)

    with true_floats():
        candidates = distinct(load(trial.kernels).candidates())
        for candidate in candidates:
            for rows in {fewest_rows(candidate.rows), 5}:
                trial.kernels.choose(replace(candidate, rows=each) for each in TUNED_ROWS)
                logits = trial.noise(rows, 5).argsort(1).astype("float32")
                inputs = [trial.noise(rows, 40), logits, trial.noise(rows, 40, spread=0.2)]
                trial.agree(candidate.kernel, lambda k, inputs=inputs: load(k)(*map(k.upload, inputs)))
    return [one.kernel for one in candidates]


def test_experts(interpret):
    kernels = interpret(try_experts)
    assert "torch grouped_mm" in kernels and len(kernels) > 5


def offered(form, has_biases):
    trial = open_trial("bfloat16", 90)
    one, biases = quantised(trial, form, 128, 512), ExpertBiases(*np.zeros((3, 1, 128), np.float32))
    square = quantised(trial, form, 128, 128)
    experts = trial.kernels.experts(
        [Expert(square, square, square)],
        Routing(1, "softmax", True),
        "silu",
        0,
        biases if has_biases else None,
    )
    candidates = [*trial.kernels.linear([one], []).candidates(), *experts.candidates()]
    libraries = {one.kernel for one in candidates if not one.kernel.startswith("triton")}
    return libraries, candidates[-1].shape


def test_a_library_is_offered_only_what_it_computes_and_no_two_kinds_of_experts_share_a_choice(interpret):
    expected = {
        ("plain", False): {"cuBLAS", "torch grouped_mm"},
        ("plain", True): {"cuBLAS"},
        ("int4 by group", False): {"torch int4"},
        **{
            (form, False): set() for form in (*FP4_TYPES, "int8 by output", "fp8 by output", "int4 by output")
        },
    }
    libraries, shapes = zip(*(interpret(offered, *case) for case in expected), strict=True)
    assert list(libraries) == list(expected.values())
    assert len(set(shapes)) == len(shapes)


def tune_experts(folder):
    spec = worker_spec(folder, "triton", dtype="float16", max_step_tokens=1)
    trials = Trials(spec, open_trial("float16").kernels, ReferenceKernels())
    candidate = next(one for one in trials.candidates() if one.operation == "experts")
    trials.run(candidate)
    return candidate.shape


@pytest.mark.parametrize(
    ("kind", "quant", "notes"), [("gpt_oss", "mxfp4", "mxfp4, biases"), ("glm4_moe", None, "float16")]
)
def test_tuning_tries_the_model_s_own_experts(interpret, tmp_path, kind, quant, notes):
    assert interpret(tune_experts, write_tiny(tmp_path, kind, quant=quant)).endswith(notes)


def try_attention():
    trial = open_trial("float16", 90)
    with cuda_only_kernels():
        caches = Caches(trial, 256, 2, 1, 64)
        one, other = caches.pages
        candidates = list(caches.of[trial.kernels].candidates(AttentionOptions(scale=1), has_drafts=False))
        caches.write([Span(0, 260, one)])
        for candidate in {(one.operation, one.kernel): one for one in candidates}.values():
            trial.kernels.choose(replace(candidate, rows=rows) for rows in TUNED_ROWS)
            caches.batches = {k: open_batches(k, page_size=256) for k in trial.backends}
            count = 19 if candidate.rows == TUNED_ROWS[-1] else 1
            caches.attend([Span(260, 261, one), Span(0, count, other)])
    return {one.kernel for one in candidates}


def is_offered(window, dtype, options):
    sizes = {"num_heads": 2, "num_kv_heads": 1, "head_dim": 64, "page_size": 256}
    cache = open_trial("float16", 90).kernels.kv_cache(
        CacheShape(num_layers=1, num_pages=1, dtype=dtype, window=window, **sizes)
    )
    offered = cache.candidates(AttentionOptions(scale=1, **options), has_drafts=False)
    return FlashAttention.NAME in {one.kernel for one in offered}


def test_varlen_attn_is_offered_only_for_plain_attention(interpret):
    assert interpret(is_offered, 0, "float16", {}) == HAS_PAGES
    assert not interpret(is_offered, 128, "float16", {})
    assert not interpret(is_offered, 0, "float8_e4m3fn", {})
    assert not interpret(is_offered, 0, "float16", {"soft_cap": 50})
    assert not interpret(is_offered, 0, "float16", {"sinks": torch.zeros(2)})


def test_attention(interpret):
    assert (FlashAttention.NAME in interpret(try_attention)) == HAS_PAGES
