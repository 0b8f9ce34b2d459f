"""Embeddings, reranking and scores over HTTP, through the `openai` package."""

import asyncio
import os
import re
import signal

import numpy as np
import openai
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from ninelives.http.routes import ENDPOINTS
from tests.http import clients
from tests.lifecycle.extremes import EXTREMES
from tests.support import tiny_pooling
from tests.support.engines import until
from tests.support.servers import run_server
from tests.support.tiny_pooling import MAX_LENGTH, texts

pytestmark = pytest.mark.slow

TEXTS = texts(9)
PROSE = [
    "A cat sleeps for twelve to sixteen hours a day.",
    "query: how long do cats sleep?",
    "  Naïve CAFÉ owners in 東京 charge ¥500 — or so they say! 🙂 ",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres. " * 50,
    "x",
    *texts(40, 60),
]
BASES = {
    "/v1/embeddings": {"input": "a"},
    "/v1/rerank": {"query": "a", "documents": ["b"]},
    "/v1/score": {"queries": "a", "documents": ["b"]},
}
CUT = {"truncate_prompt_tokens": -1}


def connect(server):
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


async def post(client, path, **body):
    return await client.post(str(client.base_url.join(path)), cast_to=object, body=body)


def vectors(reply):
    assert [one.index for one in reply.data] == list(range(len(reply.data)))
    return np.array([one.embedding for one in reply.data])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_pooling.write_embedder(tmp_path_factory.mktemp("xlm"), pooling="mean")


@pytest.fixture(scope="module")
def oracle(folder):
    return SentenceTransformer(str(folder))


@pytest.fixture(scope="module")
def server(folder):
    with run_server(folder, "--served-model-name", "m") as server:
        yield server


@pytest.fixture
async def client(server):
    async with connect(server) as client:
        yield client


@pytest.mark.parametrize("encoding", ["float", openai.omit])
async def test_embeddings_come_as_floats_or_in_base64(client, oracle, encoding):
    ids = oracle.tokenizer(TEXTS).input_ids
    for given, count in ((TEXTS, 9), (TEXTS[0], 1), (ids, 9), (ids[0], 1)):
        reply = await client.embeddings.create(model="m", input=given, encoding_format=encoding)
        np.testing.assert_allclose(vectors(reply), oracle.encode(TEXTS[:count]), atol=1e-5)
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids[:count]))
    reply = await client.embeddings.create(model="m", input=TEXTS, encoding_format=encoding, dimensions=7)
    expected = oracle.encode(TEXTS, truncate_dim=7, normalize_embeddings=True)
    np.testing.assert_allclose(vectors(reply), expected, atol=1e-5)


async def test_a_call_takes_2048_inputs_and_the_metrics_count_them(client, server, oracle):
    def counted():
        return float(
            re.search(r"(?m)^vllm:prompt_tokens_total\S* (\S+)$", server.get("/metrics")[1].decode())[1]
        )

    before = counted()
    reply = await client.embeddings.create(model="m", input=TEXTS[:8] * 256, encoding_format="float")
    np.testing.assert_allclose(vectors(reply), np.tile(oracle.encode(TEXTS[:8]), (256, 1)), atol=1e-5)
    assert counted() - before == reply.usage.prompt_tokens


async def test_scores_and_rankings_have_vllms_shapes_and_names(client, oracle):
    query, *documents = TEXTS
    cosines = oracle.encode(documents) @ oracle.encode(query)
    for path, first, second in (("/v1/score", "text_1", "text_2"), ("/score", "queries", "documents")):
        reply = await post(client, path, **{first: query, second: documents})
        assert reply["data"] == [
            {"index": index, "object": "score", "score": pytest.approx(one, abs=1e-5)}
            for index, one in enumerate(cosines)
        ]
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        reply = await post(client, path, model="m", query=query, documents=documents, top_n=2)
        assert [
            (one["index"], one["document"]["text"], one["relevance_score"]) for one in reply["results"]
        ] == [
            (index, documents[index], pytest.approx(cosines[index], abs=1e-5))
            for index in np.argsort(-cosines)[:2]
        ]
        assert reply["usage"]["total_tokens"] == sum(map(len, oracle.tokenizer(TEXTS).input_ids))


@pytest.mark.parametrize(
    ("path", "body", "param", "words"),
    [
        (
            "/v1/embeddings",
            {"input": ["a", "cat " * 95]},
            "input",
            f"{MAX_LENGTH} tokens, and input[1] makes",
        ),
        ("/v1/embeddings", {"input": []}, "input", "is empty"),
        ("/v1/embeddings", {"input": [[1], []]}, "input", "input[1] has no tokens"),
        ("/v1/embeddings", {"input": [[1], [9999]]}, "input", "input[1] must hold token ids from 0"),
        ("/v1/embeddings", {"input": ["a", 1]}, "input", "input[1] must be a text"),
        ("/v1/embeddings", {"input": [1, "a"]}, "input", "of the type int"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "input", "the limit is 2048"),
        ("/v1/embeddings", {"input": "a", "dimensions": 73}, "dimensions", "1 to 72"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions", ">= 1"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "b"}, "prompt_name", "has document, query"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype", "float16"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "adds 2"),
        ("/v1/embeddings", {"messages": [{"role": "user"}]}, "messages", "not supported"),
        ("/v1/score", {"text_1": ["a", "b"], "text_2": ["c"] * 3}, "text_1", "text_1 has 2 texts for 3"),
        ("/v1/score", {"text_1": "a", "text_2": "cat " * 95}, "text_2", "text_2[0] makes"),
        ("/v1/score", {"queries": "a"}, "documents", "is required"),
        ("/v1/rerank", {"query": "a", "documents": []}, "documents", ">= 1"),
        ("/v1/completions", {"prompt": "a"}, "model", "generates nothing"),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "a"}]},
            "model",
            "generates nothing",
        ),
    ],
)
async def test_a_bad_call_is_a_400_that_names_what_is_wrong(client, path, body, param, words):
    with pytest.raises(openai.BadRequestError, match=re.escape(words)) as refusal:
        await post(client, path, **body)
    assert refusal.value.param == param


@pytest.mark.parametrize("path", BASES)
async def test_every_extreme_field_is_refused_by_name_or_served(server, path):
    kind = ENDPOINTS[path].body_type
    async with clients.connect(server) as client:
        for field in sorted({*kind.__struct_fields__, *kind.passed} - {"model"}):
            for value in EXTREMES:
                reply = await clients.post(client, path, BASES[path] | {field: value})
                case = f"{field} = {value!r:.60}: {reply.text:.300}"
                # An instruction is a part of each input, so it is one of those that is too long.
                is_too_long = field == "instruction" and "maximum context length" in reply.text
                blamed = next(iter(BASES[path])) if is_too_long else field
                assert reply.status == 200 or (reply.status, reply.error()["param"]) == (400, blamed), case


async def test_a_routed_call_outlives_its_server(folder, server, oracle):
    with (
        run_server(folder, "--served-model-name", "m", calm=False) as doomed,
        run_server(doomed.url, calm=False, command=("ninelives", "route", server.url)) as router,
    ):
        os.kill(doomed.status()["workers"][0]["pid"], signal.SIGSTOP)
        async with connect(router) as client:
            lists = [texts(300, seed=seed) for seed in range(8)]
            calls = asyncio.gather(*(client.embeddings.create(model="m", input=one) for one in lists))
            await until(lambda: doomed.status()["requests"]["running"])
            doomed.process.kill()
            for given, reply in zip(lists, await calls, strict=True):
                np.testing.assert_allclose(vectors(reply)[-9:], oracle.encode(given[-9:]), atol=1e-5)
            assert len((await post(client, "/rerank", query="a", documents=TEXTS))["results"]) == len(TEXTS)


@pytest.mark.parametrize(
    "model",
    ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"],
)
async def test_a_real_model_agrees_with_sentence_transformers_through_a_killed_worker(model):
    with run_server(model, "--no-warm-spare", calm=False) as server:
        os.kill(pid := server.status()["workers"][0]["pid"], signal.SIGSTOP)
        async with connect(server) as client:
            if is_reranker := model.startswith("cross-encoder"):
                call = post(client, "/v1/score", queries=PROSE[1], documents=PROSE, **CUT)
            else:
                call = client.embeddings.create(model=model, input=PROSE, extra_body=CUT)
            call = asyncio.ensure_future(call)
            await until(lambda: server.status()["requests"]["running"])
            os.kill(pid, signal.SIGKILL)
            reply = await call
        assert server.status()["worker_restarts"] == 1
    if is_reranker:
        ours = [one["score"] for one in reply["data"]]
        expected = CrossEncoder(model).predict([(PROSE[1], one) for one in PROSE])
    else:
        ours, expected = vectors(reply), SentenceTransformer(model).encode(PROSE)
    np.testing.assert_allclose(ours, expected, atol=1e-3, rtol=0)
