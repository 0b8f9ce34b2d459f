"""Each operation's check passes the real kernel and catches a planted slip, which `Mixed` then avoids."""

from dataclasses import replace

import msgspec
import numpy as np
import pytest

from ninelives.kernels import open_kernels
from ninelives.kernels.compare import Disagreement, require_close
from ninelives.kernels.cpu.backend import CpuKernels
from ninelives.kernels.cpu.kv_cache import PagedCache
from ninelives.kernels.cpu.state_pool import SlotPool
from ninelives.selfcheck.checks import check
from ninelives.selfcheck.projections import matmul_operation
from ninelives.selfcheck.shapes import distinct_calls
from ninelives.selfcheck.tasks import checks_for
from ninelives.specs.device import DeviceSpec
from tests.gpu.worker.driving import Host, Request, oracle_logprobs, random_tokens, worker_spec
from tests.support.tiny import write_tiny


def swapped(operation):
    return lambda real, self, weights, biases: real(
        self, weights[::-1] if matmul_operation(weights) == operation else weights, biases
    )


def other_weights(real, self, weights, biases):
    if matmul_operation(weights) == "matmul":
        weights = [replace(weight, offset=weight.offset + 2) for weight in weights]
    return real(self, weights, biases)


def without_saves(real, self, spans):
    return real(self, [replace(span, saves=()) for span in spans])


def one_key_more(real, self, spans, **options):
    return real(self, [replace(span, start=span.start + 1, end=span.end + 1) for span in spans], **options)


def without_top_k(real, self, logits, draws):
    return real(self, logits, [msgspec.structs.replace(draw, top_k=0) for draw in draws])


SLIPS = {
    "matmul": (CpuKernels, "linear", other_weights),
    "fp8 matmul": (CpuKernels, "swiglu", swapped("fp8 matmul")),
    "int4 matmul": (CpuKernels, "swiglu", swapped("int4 matmul")),
    "norm": (CpuKernels, "rms_norm", lambda real, self, weight, eps: real(self, 1.1 * weight, eps)),
    "q/k norm": (CpuKernels, "head_norm", lambda real, self, weights, eps: real(self, weights[:-1], eps)),
    "rope": (
        CpuKernels,
        "rope",
        lambda real, self, cos, sin, heads, dim: real(self, cos, sin, heads - 1, dim),
    ),
    "attention": (PagedCache, "attention", one_key_more),
    "gate": (CpuKernels, "sigmoid_gate", lambda real, self, x, gates: x),
    "recurrence": (SlotPool, "recurrence", without_saves),
    "experts": (
        CpuKernels,
        "experts",
        lambda real, self, experts, k, *rest: real(self, experts, k - 1, *rest),
    ),
    "sampling": (CpuKernels, "sample", without_top_k),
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
    check(operation, spec, open_kernels("cpu", spec.dtype), open_kernels("reference"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("changes", [{}, {"ranks": 2}, {"ranks": 2, "expert_parallel": True}], ids=str)
def test_the_real_kernels_pass_on_each_rank(models, dtype, changes):
    spec = worker_spec(models["fp8"], dtype=dtype, **changes)
    for operation in checks_for(spec):
        run_check(operation, spec)


def test_weights_held_in_int8_pass(tmp_path):
    spec = worker_spec(write_tiny(tmp_path, "qwen3_moe"))
    for operation in ("matmul", "experts"):
        run_check(
            operation,
            msgspec.structs.replace(spec, model=msgspec.structs.replace(spec.model, holds_int8=True)),
        )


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
def test_a_slip_is_caught_even_in_bfloat16_and_its_replacement_matches_transformers(
    models, monkeypatch, operation
):
    folder = models["gptq_act_order" if operation == "int4 matmul" else "fp8"]
    owner, name, slip = SLIPS[operation]
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **options: slip(real, *arguments, **options))
    with pytest.raises(Disagreement):
        run_check(operation, worker_spec(folder, dtype="bfloat16"))

    host = Host(folder, device=DeviceSpec(replaced={operation: "reference"}))
    requests = [Request(random_tokens(length), save_at=[16]) for length in (1, 21)]
    host.generate(requests, 3, chunk=18)
    requests.append(host.after_hit(requests[1], 1))
    host.generate(requests, 3)
    for request, rows in zip(
        requests, oracle_logprobs(folder, [one.tokens for one in requests]), strict=True
    ):
        for position, score in request.scores.items():
            assert score.logprob == pytest.approx(
                float(rows[position - 1, request.tokens[position]]), abs=1e-4
            )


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
