"""The `cpu` kernels' LoRA against the reference."""

import pytest

from tests.kernels.comparing import DTYPES
from tests.support.parity import Trial, lora


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", lora.CASES)
def test_each_case_agrees(backends, name, dtype):
    lora.CASES[name](Trial(backends[0], dtype))
