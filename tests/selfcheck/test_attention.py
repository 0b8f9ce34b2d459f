"""The check of attention tries each option that a model uses: a kernel that slips in one is caught."""

from dataclasses import replace

import msgspec
import pytest

from ninelives.kernels import open_kernels
from ninelives.kernels.compare import Disagreement
from ninelives.kernels.cpu.backend import CpuKernels
from ninelives.kernels.cpu.kv_cache import PagedCache
from ninelives.selfcheck.checks import check
from ninelives.selfcheck.checksums import check_checksums
from ninelives.selfcheck.tasks import ELEMENTWISE
from tests.gpu.worker.driving import worker_spec
from tests.support.tiny import write_tiny


def without(**changes):
    def attend(real, self, batch, layer, qkv, options):
        return real(self, batch, layer, qkv, replace(options, **changes))

    return PagedCache, "attend", attend


def with_a_window(change):
    def kv_cache(real, self, shape):
        return real(self, replace(shape, window=shape.window and shape.window + change))

    return CpuKernels, "kv_cache", kv_cache


def with_a_slip_if(is_hit):
    def attend(real, self, batch, layer, qkv, options):
        return real(self, batch, layer, qkv, replace(options, scale=0) if is_hit(self, options) else options)

    return PagedCache, "attend", attend


SLIPS = {
    "no sinks": without(sinks=None),
    "no soft cap": without(soft_cap=0),
    "no scale on keys": without(k_scale=1),
    "no scale on values": without(v_scale=1),
    "one key more": with_a_window(1),
    "one key less": with_a_window(-1),
    "a layer that shares": with_a_slip_if(lambda cache, options: options.is_shared),
    "the second group": with_a_slip_if(lambda cache, options: not cache._shape.window),
}


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    """Among 1,024 keys, a usual one would not be missed."""
    folder = write_tiny(tmp_path_factory.mktemp("gemma"), "gemma4_e2b", sliding_window=1024)
    spec = worker_spec(folder, dtype="bfloat16")
    options = {"attention_sinks": True, "attention_soft_cap": 50.0, "kv_dtype": "float8_e4m3fn"}
    return msgspec.structs.replace(spec, model=msgspec.structs.replace(spec.model, **options))


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def run_check(operation, spec):
    check(operation, spec, open_kernels("cpu", spec.dtype), open_kernels("reference"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_real_kernels_pass(spec, dtype):
    spec = msgspec.structs.replace(spec, dtype=dtype)
    for operation in ("attention", "q/k norm", "rope", ELEMENTWISE):
        run_check(operation, spec)
    check_checksums(spec, open_kernels("cpu", dtype))


@pytest.mark.parametrize("slip", SLIPS)
def test_a_slip_is_caught_even_in_bfloat16(spec, monkeypatch, slip):
    owner, name, wrong = SLIPS[slip]
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: wrong(real, *arguments))
    with pytest.raises(Disagreement):
        run_check("attention", spec)
