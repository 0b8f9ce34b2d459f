"""Whole models with pictures, through the runner, against transformers in fp32."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from msgspec.structs import replace
from PIL import Image, ImageDraw
from safetensors.torch import load_file
from transformers import AutoTokenizer

from ninelives.specs.speculation import Speculation
from tests.gpu.worker.driving import BACKENDS, Host, Request, random_tokens
from tests.models.test_parity import error_against
from tests.models.test_towers import tiny  # noqa: F401 (a fixture)
from tests.support import tiny_quant
from tests.support.tiny import write_weights
from tests.support.tiny_oracle import write_twin
from tests.support.tiny_vision import KINDS, draw_pixels, draw_prompt, make_prompt, write_tiny_vision
from tests.support.vision_oracle import VisionOracle

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}


def request_for(prompt, **settings):
    return Request(prompt.tokens, spans=prompt.spans, pixels=prompt.pixels, **settings)


def serve_pictures(host, folder):
    """Two prompts with pictures beside one of text, cut inside the pictures, and then a hit past one."""
    requests = [
        request_for(draw_prompt(folder, 1, spans=3), save_at=[32]),
        Request(random_tokens(20)),
        request_for(draw_prompt(folder, 2, spans=1)),
    ]
    host.generate(requests, 3, chunk=19)
    assert all(list(request.scores) == list(range(1, len(request.tokens))) for request in requests)
    host.generate([cached := host.after_hit(requests[0], 2)], 3)
    return [*requests, cached]


def largest_error(folder, requests):
    oracle = VisionOracle(folder)
    return error_against([oracle.logprobs(one.tokens, one.spans, one.pixels) for one in requests], requests)


def error_on_triton(folder, kind):
    """For a process in which Triton's interpreter runs."""
    request = request_for(draw_prompt(write_tiny_vision(folder, kind), spans=1))
    Host(folder, "triton", max_length=64, max_step_tokens=64).generate([request], 2, chunk=19)
    return largest_error(folder, [request])


@pytest.mark.parametrize("kind", KINDS)
def test_tiny_models_match_transformers(tiny, kind):  # noqa: F811
    folder = tiny(kind)
    requests = [one for kernels in BACKENDS for one in serve_pictures(Host(folder, kernels), folder)]
    assert largest_error(folder, requests) < 1e-3


def test_frames_beside_a_picture_match_transformers_under_yarn(tmp_path):
    rope = KINDS["qwen3_vl"][3]["rope_scaling"] | YARN
    folder = write_tiny_vision(tmp_path, "qwen3_vl", rope_scaling=rope)
    first, second = (draw_pixels(seed, 24, 40, frames=2) for seed in (0, 1))
    request = request_for(make_prompt(folder, [11], first, [12], draw_pixels(2, 40, 16), [13], second, [14]))
    Host(folder).generate([request], 3, chunk=11)
    assert largest_error(folder, [request]) < 1e-3


def test_the_draft_head_takes_the_tower_s_output_for_a_pad_token(tiny):  # noqa: F811
    folder, seen = tiny("qwen3_5"), []
    host = Host(folder, "reference", speculation=Speculation(method="mtp", drafts=2))
    head = host.runner.loaded.model.draft_head
    norm, request = head.token_norm, request_for(draw_prompt(folder, spans=1))
    head.token_norm = lambda x: seen.append(x.clone()) or norm(x)
    host.step([request])
    (span,), (entries,) = request.spans, seen
    pixels = np.frombuffer(request.pixels[span.digest], np.uint8).reshape(1, span.height, span.width, 3)
    (expected,) = VisionOracle(folder).encodings(pixels)
    np.testing.assert_allclose(entries[span.start : span.end], expected, atol=1e-4)
    assert all(host.step([request], drafts=2)[0].drafted for _ in range(3))
    assert largest_error(folder, [request]) < 1e-3


def write_quantised(folder, kind, quant, targets):
    """Return the quantised model, and the plain one that has its values."""
    own = write_tiny_vision(folder / "own", kind, intermediate_size=104)
    generator, tensors = torch.Generator().manual_seed(0), load_file(own / "model.safetensors")
    write_weights(own, tiny_quant.quantise(tensors, quant, generator, re.compile(targets)), 1)
    config = json.loads((own / "config.json").read_text()) | {
        "quantization_config": tiny_quant.CONFIGS[quant]
    }
    (own / "config.json").write_text(json.dumps(config))
    return own, write_twin(own, folder / "twin")


@pytest.mark.parametrize(
    ("kind", "quant", "targets"),
    [
        ("qwen3_vl", "fp8", r".*_proj"),
        ("qwen3_vl", "gptq_asym", r".*(_proj|attn\.qkv|attn\.proj|linear_fc\d)"),
        ("smolvlm", "awq", r".*(_proj|\.fc\d|\.proj)"),
        ("gemma4", "ct_fp8_channel", r".*(_proj|\.linear|_projection)"),
    ],
)
def test_a_quantised_checkpoint_matches_transformers_with_its_tower_quantised_or_not(
    tmp_path, kind, quant, targets
):
    folder, twin = write_quantised(tmp_path, kind, quant, targets)
    assert largest_error(twin, serve_pictures(Host(folder), folder)) < 1e-3


@pytest.mark.slow
def test_smolvlm_reads_drawn_words_as_transformers_does():
    files = ["*.json", "*.txt", "model.safetensors"]
    folder = Path(snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=files))
    tokenizer, picture = AutoTokenizer.from_pretrained(folder), Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(picture).text((40, 200), "HELLO 42", "black", font_size=90)
    before = tokenizer.encode("<|im_start|>User:<fake_token_around_image><global-img>")
    after = tokenizer.encode("<fake_token_around_image>What does the text say?<end_of_utterance>\nAssistant:")
    request = request_for(make_prompt(folder, before, np.array(picture)[None], after))
    request.sampling = replace(request.sampling, temperature=0)
    Host(folder).generate([request], 12, chunk=40)
    assert "hello 42" in tokenizer.decode(request.output).lower()
    assert largest_error(folder, [request]) < 2e-3
