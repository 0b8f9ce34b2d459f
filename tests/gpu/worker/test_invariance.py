"""On the `cpu` kernels, a request's tokens and logprobs do not depend on how it was scheduled."""

import pytest

from ninelives import machine
from ninelives.messages.steps import Sampling
from tests.gpu.worker.driving import Host, Request, random_tokens
from tests.support.tiny import write_tiny

PROMPT = random_tokens(150)
OUTPUT = 20
SAMPLING = Sampling(
    seed=2**64 - 1, top_k=50, top_p=0.95, repetition_penalty=1.2, frequency_penalty=0.5, presence_penalty=0.5,
    logprobs=4, prompt_logprobs=4,
)  # fmt: skip
MODELS = {
    **{
        dtype: ("llama3", {"dtype": dtype, "intermediate_size": 1100})
        for dtype in ("float32", "bfloat16", "float16")
    },
    "hybrid": ("qwen3_5_moe", {"dtype": "bfloat16"}),
    "hybrid-fp8": ("qwen3_5_moe", {"dtype": "float16", "quant": "fp8"}),
    "hybrid-gptq": ("qwen3_5_moe", {"dtype": "float32", "quant": "gptq_asym"}),
    "hybrid-integers": ("qwen3_5_moe", {"dtype": "float16", "quant": "gptq_asym"}),
}


@pytest.fixture(scope="module", params=MODELS)
def open_host(request, tmp_path_factory):
    kind, settings = MODELS[request.param]
    folder = write_tiny(tmp_path_factory.mktemp("model"), kind, **settings)
    return lambda **changes: Host(folder, dtype=settings["dtype"], **changes)


@pytest.fixture(scope="module")
def alone(open_host):
    return run(open_host())


def run(host, others=(), chunk=10**6, save_at=()):
    request = Request(PROMPT, SAMPLING, save_at=save_at)
    host.generate([*others[:3], request, *others[3:]], OUTPUT, chunk)
    assert len(request.scores) == len(PROMPT) + OUTPUT - 1
    return request


def assert_same(request, alone):
    assert (request.tokens, request.scores) == (alone.tokens, alone.scores)


@pytest.mark.parametrize("company", [1, 6, 16])
def test_in_any_batch(open_host, alone, company):
    others = [Request(random_tokens(1 + 7 * index, index + 1)) for index in range(company)]
    assert_same(run(open_host(), others, chunk=64), alone)


@pytest.mark.parametrize("chunk", [1, 2, 7, 16, 149])
def test_under_any_chunking(open_host, alone, chunk):
    assert_same(run(open_host(), chunk=chunk), alone)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_with_any_number_of_threads(open_host, alone, monkeypatch, threads):
    monkeypatch.setattr(machine, "thread_count", lambda: threads)
    assert_same(run(open_host()), alone)


@pytest.mark.parametrize("page_size", [1, 3, 17, 256])
def test_with_any_page_size(open_host, alone, page_size):
    assert_same(run(open_host(page_size=page_size, num_pages=170)), alone)


def test_when_decoded_tokens_are_recomputed_as_prefill(open_host, alone):
    request = Request(alone.tokens[:-8], SAMPLING, prompt_length=len(PROMPT))
    open_host().generate([request], OUTPUT)
    assert request.tokens == alone.tokens
    assert len(request.scores) == len(PROMPT) - 1 + 8
    assert request.scores == {position: alone.scores[position] for position in request.scores}


@pytest.mark.parametrize("chunk", [5, 48], ids=["saved in mid-chunk", "saved at a chunk's end"])
def test_after_a_cache_hit(open_host, alone, chunk):
    host = open_host(page_size=1, num_pages=400)
    donor = run(host, chunk=chunk, save_at=[1, 144])
    assert_same(donor, alone)
    for start in donor.save_at:
        request = host.after_hit(donor, pages=start)
        host.generate([request], OUTPUT)
        assert request.tokens == alone.tokens
        assert request.scores == {at: score for at, score in alone.scores.items() if at > start}
