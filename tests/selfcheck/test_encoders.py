"""The checks for pictures and encoders pass the real kernels and catch planted slips."""

from dataclasses import replace

import pytest

from ninelives.kernels import open_kernels
from ninelives.kernels.compare import Disagreement
from ninelives.kernels.cpu.backend import CpuKernels
from ninelives.kernels.cpu.kv_cache import PagedCache
from ninelives.selfcheck.checks import check
from ninelives.selfcheck.tasks import checks_for
from tests.gpu.worker.driving import worker_spec
from tests.support.tiny_vision import write_tiny_vision


def causal(real, self, batch, layer, qkv, options):
    return real(self, batch, layer, qkv, replace(options, is_bidirectional=False))


def as_one_sequence(real, self, shape, lengths):
    return real(self, shape, [sum(lengths)])


def without_axes(real, self, *arguments):
    return real(self, *arguments[:5])


SLIPS = {
    "encoder: sequences": (CpuKernels, "encoder_kv", as_one_sequence),
    "encoder: norm": (CpuKernels, "layer_norm", lambda real, self, gains, _, eps: self.rms_norm(gains, eps)),
    "encoder: gelu": (CpuKernels, "gelu", lambda real, self, x, is_exact: self.clamp(x, 0, 99)),
    "encoder: clamp": (CpuKernels, "clamp", lambda real, self, x, low, high: real(self, x, -high, high)),
    "encoder: means": (CpuKernels, "mean_rows", lambda real, self, x, lengths: real(self, x, lengths[::-1])),
    "encoder: axes": (CpuKernels, "rope", without_axes),
    "rope": (CpuKernels, "rope", without_axes),
    "attention": (PagedCache, "attend", causal),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {kind: write_tiny_vision(tmp_path_factory.mktemp(kind), kind) for kind in ("qwen3_vl", "gemma4")}


def run_check(operation, spec):
    check(operation, spec, CpuKernels(spec.dtype, threads=1), open_kernels("reference"))


@pytest.mark.parametrize("changes", [{"dtype": "float32"}, {"dtype": "bfloat16", "ranks": 2}], ids=str)
@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma4"])
def test_the_real_kernels_pass(models, kind, changes):
    spec = worker_spec(models[kind], **changes)
    assert "encoder" in checks_for(spec)
    for operation in checks_for(spec):
        run_check(operation, spec)


def test_a_text_model_has_no_such_check(tiny):
    assert "encoder" not in checks_for(worker_spec(tiny))


@pytest.mark.parametrize("operation", SLIPS)
def test_a_slip_is_caught_even_in_bfloat16(models, monkeypatch, operation):
    folder = models["gemma4" if operation == "attention" else "qwen3_vl"]
    owner, name, slip = SLIPS[operation]
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments, **options: slip(real, *arguments, **options))
    with pytest.raises(Disagreement):
        run_check(operation.partition(":")[0], worker_spec(folder, dtype="bfloat16"))
