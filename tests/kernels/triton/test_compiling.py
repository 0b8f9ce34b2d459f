"""Every kernel compiles for each chip, with the launch configurations that it would get there."""

import pytest

from ninelives.errors import StartupError
from tests.kernels.triton import compiling, interpreted

pytestmark = pytest.mark.gpu_build
MODELS = (
    compiling.qwen3_8b,
    compiling.qwen3_30b_a3b,
    compiling.qwen3_5_35b_a3b,
    compiling.qwen3_5_397b_a17b,
    compiling.gemma4_31b,
    compiling.gpt_oss,
    compiling.vision,
)


def check_fit(builds, capability):
    assert not [one for one in builds if one.shared_bytes > compiling.CHIPS[capability].shared_bytes]


@pytest.mark.parametrize("capability", compiling.CHIPS)
def test_every_kernel_fits_the_chip_and_no_length_compiles_it_again(natively, capability):
    *by_model, later = natively(compiling.build, capability, "bfloat16", *MODELS, compiling.other_steps)
    builds = [one for some in by_model for one in some]
    assert {one.kernel for one in builds} == natively(compiling.declared_kernels)
    check_fit(builds, capability)
    assert later == []
    products = [one for one in builds if one.kernel == "multiply_tiles"]
    assert any(one.is_fp8 for one in products) == (capability >= 89)
    if capability == 90:
        assert {one.products for one in products} == {("wgmma",)}


def test_float32_fits_the_smallest_chip_and_is_never_rounded_to_tf32(natively):
    (builds,) = natively(compiling.build, 89, "float32", compiling.wide_floats)
    assert {"attend_tiles", "multiply_tiles", "solve_chunks", "scan_chunks"} <= {one.kernel for one in builds}
    check_fit(builds, 89)
    assert not [one for one in builds if one.has_tf32]


def test_the_smallest_and_the_ragged_shapes_compile(natively):
    (builds,) = natively(compiling.build, 90, "bfloat16", compiling.odd_shapes)
    assert len({one.kernel for one in builds}) > 20
    check_fit(builds, 90)


def test_the_cpu_is_refused_without_the_interpreter(natively):
    with pytest.raises(StartupError, match="TRITON_INTERPRET=1"):
        natively(interpreted.open_backend, "float32")
