"""Incident C: 768-wide experts on 8 ranks are 96 wide, which broke a kernel's blocks after loading."""

import pytest

from tests.gpu.worker.driving import random_tokens
from tests.http.clients import connect
from tests.incidents import lines
from tests.incidents.tiny_models import complete_and_check
from tests.support import tiny_quant
from tests.support.servers import run_server
from tests.support.tiny import write_tiny

SHAPES = {"num_attention_heads": 32, "num_key_value_heads": 4, "moe_intermediate_size": 768}
SHAPES |= {"hidden_size": 256, "head_dim": 32, "num_experts": 8, "num_hidden_layers": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stored", "flags", "tolerance"),
    [
        pytest.param({"dtype": "bfloat16"}, [], 0.05, id="bf16"),  # the cache has 8 bits of precision
        pytest.param({"dtype": "bfloat16"}, ["--dtype", "float32"], 1e-3, id="bf16 widened"),
        pytest.param({"quant": "fp8"}, [], 1e-3, id="fp8"),
        pytest.param({"quant": "gptq_zero7"}, [], 1e-3, id="gptq"),
    ],
)
async def test_eight_ranks_match_transformers(tmp_path, monkeypatch, stored, flags, tolerance):
    monkeypatch.setitem(tiny_quant.CONFIGS["fp8"], "weight_block_size", [128, 128])
    monkeypatch.setitem(tiny_quant.CONFIGS["gptq_zero7"], "group_size", 128)
    model = write_tiny(tmp_path, "qwen3_moe", experts="published", **SHAPES | stored)
    with run_server(model, *lines.C, *flags) as server:
        assert len(server.status()["workers"]) == 8
        assert "whole experts" not in server.log()
        async with connect(server) as client:
            await complete_and_check(client, model, random_tokens(40), tolerance=tolerance)
