"""Incident D: one prompt a token over the context limit, after which no request ever finished."""

import asyncio

import pytest

from tests.gpu.worker.driving import random_tokens
from tests.http.clients import CHAT, COMPLETIONS, HELLO, beside_a_stream, connect, metrics, post
from tests.incidents import lines
from tests.incidents.tiny_models import complete_and_check, write_hybrid
from tests.observe.scraping import GAUGES
from tests.support.engines import is_at_rest
from tests.support.servers import run_server

pytestmark = pytest.mark.slow

L = 256
CHAT_OVERHEAD = 8  # the tokens that the template puts around one message


@pytest.fixture(scope="module")
def server(tiny):
    """The pool holds exactly one request of the greatest length."""
    with run_server(
        tiny, "--max-model-len", L, "--block-size", 16, "--num-gpu-blocks-override", 16
    ) as server:
        yield server


def check_at_rest(server):
    server.wait_for(lambda: is_at_rest(server.status()))
    assert [metrics(server)[name] for name in GAUGES] == [0, 0, 0]
    assert server.get("/health")[0] == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body_of"),
    [
        (COMPLETIONS, lambda length: {"prompt": random_tokens(length)}),
        (COMPLETIONS, lambda length: {"prompt": "x" * length}),
        (CHAT, lambda length: {"messages": [{"role": "user", "content": "x" * (length - CHAT_OVERHEAD)}]}),
    ],
    ids=["token ids", "text", "chat"],
)
async def test_prompts_around_the_limit_disturb_nobody(server, path, body_of, stream):
    options = {"max_tokens": 50, "ignore_eos": True}
    options |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    async with connect(server) as client:
        async with beside_a_stream(client, max_tokens=200):
            fits, full, over = await asyncio.gather(
                *(post(client, path, body_of(length) | options) for length in (L - 1, L, L + 1))
            )
        usage = (fits.chunks()[-1] if stream else fits.json())["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (L - 1, 1)
        for reply in (full, over):
            assert (reply.status, reply.error()["param"]) == (400, "input_tokens")
        assert over.error()["message"] == (
            f"This model's maximum context length is {L} tokens. "
            f"The prompt is too long: {L + 1} tokens > {L} maximum."
        )
        normal = await post(client, CHAT, {"messages": HELLO, "max_tokens": 5, "ignore_eos": True})
        assert normal.json()["usage"]["completion_tokens"] == 5
    check_at_rest(server)


async def test_a_pool_too_small_for_its_load_finishes_every_request_unchanged(server):
    lengths = [1, 5, 16, 17, 30, 33, 60, 64, 100, 150, 200, 255]
    options = {"max_tokens": L, "ignore_eos": True, "seed": 2, "return_token_ids": True}
    bodies = [{"prompt": random_tokens(length, length)} | options for length in lengths]
    async with connect(server) as client:
        before = metrics(server)["vllm:num_preemptions_total"]
        crowded = await asyncio.gather(*(post(client, COMPLETIONS, body) for body in bodies))
        assert metrics(server)["vllm:num_preemptions_total"] > before
        alone = [await post(client, COMPLETIONS, body) for body in bodies]
    assert [reply.json()["usage"]["total_tokens"] for reply in crowded] == [L] * len(lengths)
    assert [reply.json()["choices"] for reply in crowded] == [reply.json()["choices"] for reply in alone]
    check_at_rest(server)


async def test_its_own_command_line_refuses_131073_tokens_and_serves_the_next_request(tmp_path):
    model = write_hybrid(tmp_path, quant="fp8")
    with run_server(model, *lines.D) as ranked:
        assert len(ranked.status()["workers"]) == 2
        async with connect(ranked) as client:
            for stream in (False, True):
                over = await post(client, COMPLETIONS, {"prompt": random_tokens(131073), "stream": stream})
                assert over.status == 400
                assert "131073 tokens > 131072 maximum" in over.error()["message"]
                await complete_and_check(client, model, random_tokens(20))
        check_at_rest(ranked)
