"""Each operation's check passes the real kernel and catches a planted slip."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest

from ninelives.kernels import open_kernels
from ninelives.kernels.compare import Disagreement, require_close
from ninelives.kernels.cpu.backend import CpuKernels
from ninelives.kernels.cpu.kv_cache import PagedCache
from ninelives.kernels.cpu.state_pool import SlotPool
from ninelives.kernels.draw import TOP_K
from ninelives.selfcheck.checks import check
from ninelives.selfcheck.projections import matmul_operation
from ninelives.selfcheck.shapes import distinct_calls, reference
from ninelives.selfcheck.tasks import checks_for
from tests.gpu.worker.driving import worker_spec
from tests.support.tiny import write_tiny


def swapped(operation):
    return lambda real, self, weights, *rest: real(
        self, weights[::-1] if matmul_operation(weights) == operation else weights, *rest
    )


def other_weights(real, self, weights, biases):
    if matmul_operation(weights) == "matmul":
        weights = [replace(weight, offset=weight.offset + 2) for weight in weights]
    return real(self, weights, biases)


def without_saves(real, self, batch, *rest):
    self._stream.finish()
    batch.save_slots[:] = -1
    return real(self, batch, *rest)


def one_key_more(real, self, batch, *rest, **options):
    self._stream.finish()
    batch.outputs.starts[:] += 1
    return real(self, batch, *rest, **options)


def with_the_usual_scale(real, self, batch, layer, qkv, options):
    return real(self, batch, layer, qkv, replace(options, scale=self._shape.head_dim**-0.5))


def without_top_k(real, self, logits, batch, first):
    batch.leases.int_settings[:, TOP_K] = 0
    real(self, logits, batch, first)


def without_drafts(real, self, batch):
    self.finish()
    batch.inputs.drafts[:] = 0
    real(self, batch)


SLIPS = {
    "matmul": (CpuKernels, "linear", other_weights),
    "fp8 matmul": (CpuKernels, "glu", swapped("fp8 matmul")),
    "int4 matmul": (CpuKernels, "glu", swapped("int4 matmul")),
    "norm": (CpuKernels, "rms_norm", lambda real, self, weight, eps: real(self, 1.1 * weight, eps)),
    "q/k norm": (CpuKernels, "head_norm", lambda real, self, weights, eps: real(self, weights[:-1], eps)),
    "rope": (
        CpuKernels,
        "rope",
        lambda real, self, x, positions, table, heads, dim, axes: real(
            self, x, positions, table, heads - 1, dim
        ),
    ),
    "attention": (PagedCache, "attend", one_key_more),
    "attention: scale": (PagedCache, "attend", with_the_usual_scale),
    "elementwise: activate": (
        CpuKernels,
        "activate",
        lambda real, self, gate, up, activation: real(self, up, gate, activation),
    ),
    "elementwise: scale": (
        CpuKernels,
        "scale",
        lambda real, self, x, factor, add=None: real(self, x, factor),
    ),
    "elementwise: soft cap": (CpuKernels, "soft_cap", lambda real, self, x, cap: x),
    "gate": (CpuKernels, "sigmoid_gate", lambda real, self, x, gates: x),
    "recurrence": (SlotPool, "recur", without_saves),
    "recurrence: commit": (SlotPool, "commit", lambda real, self, batch: None),
    "experts": (
        CpuKernels,
        "experts",
        lambda real, self, experts, routing, *rest: real(self, experts, routing._replace(top_k=1), *rest),
    ),
    "sampling": (CpuKernels, "sample", without_top_k),
    "sampling: scores": (
        CpuKernels,
        "score",
        lambda real, self, logits, tokens, *rest: real(self, logits, 0 * tokens, *rest),
    ),
    "rows: faults": (CpuKernels, "flag_non_finite", lambda real, self, x, batch: None),
    "rows: accept": (CpuKernels, "accept", without_drafts),
    "rows: n-grams": (
        CpuKernels,
        "match_ngrams",
        lambda real, self, batch, low, high: real(self, batch, low, low),
    ),
    "rows: drafts": (CpuKernels, "append_drafts", lambda real, self, batch: None),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    kinds = {"fp8": "qwen3_5_moe", "gptq_act_order": "qwen3"}
    return {
        quant: write_tiny(tmp_path_factory.mktemp(quant), kind, quant=quant) for quant, kind in kinds.items()
    }


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def run_check(operation, spec):
    kernels = open_kernels("cpu", spec.dtype)
    check(operation, spec, kernels, reference(None, kernels.context.int8_input_bits))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("changes", [{}, {"ranks": 2}, {"ranks": 2, "expert_parallel": True}], ids=str)
def test_the_real_kernels_pass_on_each_rank(models, dtype, changes):
    spec = worker_spec(models["fp8"], dtype=dtype, **changes)
    for operation in checks_for(spec):
        run_check(operation, spec)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("load_as", ["int8", "int4"])
def test_weights_rounded_at_load_pass(tmp_path, load_as, dtype):
    spec = worker_spec(write_tiny(tmp_path, "qwen3_moe", hidden_size=64), dtype=dtype)
    model = msgspec.structs.replace(spec.model, load_as=load_as, has_int8_tables=True)
    for operation in ("matmul", "int4 matmul", "experts"):
        run_check(operation, msgspec.structs.replace(spec, model=model))


def test_the_shapes_are_the_rank_s_own(models):
    def widths(**changes):
        calls = distinct_calls(worker_spec(models["fp8"], **changes))
        return [
            (len(call.weights), call.weights[0].gate.shape[0]) for call in calls if call.method == "experts"
        ]

    assert widths() == [(7, 40)]
    assert widths(ranks=2, expert_parallel=True, rank=1) == [(3, 40)]
    assert widths(ranks=2)[0][1] + widths(ranks=2, rank=1)[0][1] == 40


@pytest.mark.parametrize("operation", SLIPS)
def test_a_slip_is_caught_even_in_bfloat16(models, monkeypatch, operation):
    folder = models["gptq_act_order" if operation == "int4 matmul" else "fp8"]
    owner, name, slip = SLIPS[operation]
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **options: slip(real, *arguments, **options))
    with pytest.raises(Disagreement):
        run_check(operation.partition(":")[0], worker_spec(folder, dtype="bfloat16"))


def test_rounding_passes_and_one_wrong_value_does_not():
    expected = np.random.default_rng(0).standard_normal((5, 4096)).astype(np.float32)
    rounded = (expected.view(np.uint32) & 0xFFFF0000).view(np.float32)
    require_close(rounded, expected, "bfloat16")
    with pytest.raises(Disagreement, match="float32 allows"):
        require_close(rounded, expected, "float32")
    for wrong in (expected[3, 7] + 1, np.nan):
        rounded[3, 7] = wrong
        with pytest.raises(Disagreement):
            require_close(rounded, expected, "bfloat16")
