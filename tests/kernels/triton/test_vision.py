"""A vision model over the Triton kernels in the interpreter."""

import pytest

from tests.models.test_vision import error_on_triton


@pytest.mark.slow
def test_a_tower_with_deepstack_matches_transformers(interpret, tmp_path):
    assert interpret(error_on_triton, tmp_path, "qwen3_vl") < 1e-3
