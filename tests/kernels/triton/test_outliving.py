"""Memory that outlives a worker on CUDA, with a stand-in for the driver."""

import mmap

import pytest
import torch
from cuda.bindings import driver

from ninelives.kernels import open_chosen
from ninelives.kernels.cuda_segments import CudaMapper
from ninelives.selfcheck.checksums import check_checksums
from tests.gpu.worker.driving import worker_spec
from tests.kernels.triton.driver import GRANULARITY, stand_in, succeed_on_the_stand_in
from tests.support.tiny import write_tiny

SMALL = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


def test_a_segment_is_zeroed_shared_and_charged_in_whole_granules():
    with stand_in(room_bytes=2 * GRANULARITY) as device:
        mapper = CudaMapper(torch.device("cpu"))
        made = mapper.create(GRANULARITY + 1)
        assert (len(made.bytes), made.bytes.max()) == (2 * GRANULARITY, 0)
        made.bytes[-1] = 7
        mapper.protect(made)
        found = mapper.attach(made.descriptor, len(made.bytes), is_writable=False)
        assert found.bytes[-1] == 7
        assert device.access == {made.address: mmap.PROT_READ, found.address: mmap.PROT_READ}
        with pytest.raises(MemoryError):
            mapper.create(1)


def test_the_binding_refuses_a_wrong_argument():
    with stand_in(), pytest.raises(TypeError):
        driver.cuMemGetAllocationGranularity("no properties", driver.CUmemAllocationGranularity_flags(0))


def checked(folder):
    spec = worker_spec(folder, "triton")
    check_checksums(spec, open_chosen(spec))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_checksums_pass_their_self_check(interpret, tmp_path, dtype):
    assert interpret(checked, write_tiny(tmp_path, "qwen3_5", dtype=dtype, **SMALL)) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [("qwen3", {"quant": "gptq", "num_hidden_layers": 1}), ("qwen3_5_moe", {"quant": "fp8"} | SMALL)],
)
def test_a_successor_goes_on_from_the_devices_memory(interpret, tmp_path, kind, options):
    folder = write_tiny(tmp_path / "model", kind, **options)
    assert interpret(succeed_on_the_stand_in, folder) == [mmap.PROT_READ, mmap.PROT_READ | mmap.PROT_WRITE]
