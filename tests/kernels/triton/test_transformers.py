"""A model that runs through transformers' code, over the Triton kernels in the interpreter."""

import pytest

from tests.support.tiny_transformers import error_on_triton


@pytest.mark.slow
def test_windows_sinks_and_experts_match_transformers(interpret, tmp_path):
    assert interpret(error_on_triton, tmp_path, "MiMoV2FlashForCausalLM", "float32") < 1e-3
