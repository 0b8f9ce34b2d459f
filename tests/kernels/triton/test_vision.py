"""Vision models over the Triton kernels in the interpreter."""

import pytest

from tests.models.test_vision import error_on_triton


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["smolvlm", "qwen3_vl", "gemma4", "gemma4_e2b"])
def test_a_picture_matches_transformers(interpret, tmp_path, kind):
    assert interpret(error_on_triton, tmp_path, kind) < 1e-3
