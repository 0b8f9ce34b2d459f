"""Embeddings and scores through the library, against sentence-transformers."""

import asyncio
import os
import shutil
import signal

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from transformers import AutoModel

from ninelives import EngineBusy, InvalidRequest, RequestFailed
from ninelives.actors.memory import MAX_SHARE, MIB, Account
from tests.faults.harness import frozen
from tests.support import tiny_pooling
from tests.support.engines import open_engine, until
from tests.support.tiny_pooling import MAX_LENGTH, RERANKER_OVERRIDES, texts

TEXTS = [*texts(40), "", "a <pad> in the text, and a [SEP] too"]
LONG = "the quick cat " * 60


def assert_close(ours, expected):
    np.testing.assert_allclose(ours, expected, atol=2e-5, rtol=1e-4)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return tiny_pooling.write_embedder(tmp_path_factory.mktemp("xlm"))


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return tiny_pooling.write_qwen3_embedder(tmp_path_factory.mktemp("qwen3"))


async def test_an_encoder_embeds_as_sentence_transformers_does(embedder):
    oracle = SentenceTransformer(str(embedder))
    # Steps are shorter than some of the inputs, which then get one of their own.
    async with open_engine(
        embedder, max_num_batched_tokens=40, max_num_seqs=8, max_num_queued_reqs=20
    ) as engine:
        assert (engine.task, engine.max_model_len, engine.status().pool.total) == ("embed", MAX_LENGTH, 0)
        result = await engine.embed(TEXTS)
        assert_close(result.embeddings, oracle.encode(TEXTS))
        ids = oracle.tokenizer(TEXTS).input_ids
        assert result.usage.prompt_tokens == sum(map(len, ids))
        assert ((await engine.embed(ids[::-1])).embeddings == result.embeddings[::-1]).all()

        short = await engine.embed(TEXTS[:5], prompt_name="query", dimensions=10)
        expected = oracle.encode(TEXTS[:5], prompt_name="query", truncate_dim=10, normalize_embeddings=True)
        assert_close(short.embeddings, expected)

        with pytest.raises(InvalidRequest, match=rf"is {MAX_LENGTH} tokens, and input\[42\] makes"):
            await engine.embed([*TEXTS, LONG])
        assert_close((await engine.embed(LONG, truncate_prompt_tokens=-1)).embeddings[0], oracle.encode(LONG))

        cosines = oracle.similarity(oracle.encode(TEXTS[0]), oracle.encode(TEXTS[1:9]))[0]
        ranking = await engine.rerank(TEXTS[0], TEXTS[1:9], top_n=3)
        assert [one.index for one in ranking.results] == cosines.argsort(descending=True)[:3].tolist()
        assert_close([one.score for one in ranking.results], cosines.topk(3).values)

        for call in (engine.generate("the cat"), engine.chat([{"role": "user", "content": "a"}])):
            with pytest.raises(InvalidRequest, match="generates nothing"):
                await call


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "pooling"), [("BertModel", "mean"), ("RobertaModel", "lasttoken")])
async def test_dense_modules_follow_the_pooling(tmp_path, architecture, pooling):
    folder = tiny_pooling.write_embedder(tmp_path, architecture, pooling, dense=True, normalize=False)
    async with open_engine(folder) as engine:
        assert_close((await engine.embed(TEXTS)).embeddings, SentenceTransformer(str(folder)).encode(TEXTS))


@pytest.mark.slow
@pytest.mark.parametrize("stem", ["Bert", "XLMRoberta"])
async def test_a_cross_encoder_scores_and_cuts_pairs_as_sentence_transformers_does(tmp_path, stem):
    folder = tiny_pooling.write_encoder(tmp_path, f"{stem}ForSequenceClassification")
    oracle = CrossEncoder(str(folder))
    queries, documents = texts(60, 45, seed=1), [*texts(58, 45, seed=2), "a [SEP] b </s> c", ""]
    documents[0] = LONG * 30
    async with open_engine(folder) as engine:
        for limit in (MAX_LENGTH, 21):
            oracle.max_seq_length = limit
            ours = await engine.score(queries, documents, truncate_prompt_tokens=limit)
            assert_close(ours.scores, oracle.predict(list(zip(queries, documents, strict=True))))
        raw = await engine.score("a cat", "the time", use_activation=False)
        assert_close(raw.scores, oracle.predict([("a cat", "the time")], activation_fn=torch.nn.Identity()))
        with pytest.raises(InvalidRequest, match=r"documents\[1\] makes"):
            await engine.rerank("a cat", ["a", LONG])
        with pytest.raises(InvalidRequest, match="gives no embeddings"):
            await engine.embed("a cat")


@pytest.mark.slow
async def test_a_query_takes_turns_with_more_long_lists_than_the_steps_in_flight_hold(embedder):
    async with open_engine(embedder, max_num_batched_tokens=40) as engine:
        for tenants in ("aaaaa", "abcde"):
            lists = [asyncio.create_task(engine.embed([[5] * 90] * 1000, tenant=one)) for one in tenants[:4]]
            await until(lambda lists=lists: len({one.call for one in engine.open_requests()}) == len(lists))
            await engine.embed([[5] * 90] * 3, tenant=tenants[4])
            assert not any(one.done() for one in lists)
            for one in lists:
                one.cancel()
            await asyncio.wait(lists)


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    tiny_pooling.write_embedder(folder, "BertModel", "mean", dense=True)
    tiny_pooling.edit_json(folder / "1_Pooling" / "config.json", include_prompt=False)
    tiny_pooling.edit_json(folder / "config_sentence_transformers.json", prompts={})
    return folder


@pytest.mark.slow
async def test_texts_that_no_tokenizer_takes_whole_and_prompts_that_the_model_leaves_out(bert):
    run = "acgt" * 10_000
    async with open_engine(bert) as engine:
        ours = await engine.embed(LONG + run, truncate_prompt_tokens=-1)
        assert_close(ours.embeddings[0], SentenceTransformer(str(bert)).encode(LONG + run))
        with pytest.raises(InvalidRequest, match=r"^input\[2\]: The text has a run"):
            await engine.embed(["a", [5], run], truncate_prompt_tokens=-1)
        with pytest.raises(InvalidRequest, match="include_prompt"):
            await engine.embed("the cat", instruction="the query is: ")


@pytest.mark.slow
async def test_an_update_checks_the_weights_of_dense_modules_and_is_named_after_them(bert, tmp_path):
    other = shutil.copytree(bert, tmp_path / "other")
    tensors = load_file(bert / (path := "2_Dense/model.safetensors"))
    async with open_engine(bert, calm=False) as engine:
        first = engine.weight_version
        assert await engine.update_weights(other) == first
        save_file({name: one * torch.nan for name, one in tensors.items()}, other / path)
        with pytest.raises(InvalidRequest, match=r"2_Dense\.linear\.\w+ holds a NaN"):
            await engine.update_weights(other)
        save_file({name: -one for name, one in tensors.items()}, other / path)
        assert await engine.update_weights(other) != first
        assert_close((await engine.embed(TEXTS)).embeddings, SentenceTransformer(str(other)).encode(TEXTS))
        (other / "modules.json").unlink()
        with pytest.raises(InvalidRequest, match="with its sentence-transformers files"):
            await engine.update_weights(other)


@pytest.mark.slow
async def test_a_list_may_have_more_embeddings_than_the_budget_holds(tmp_path):
    folder = tiny_pooling.write_encoder(tmp_path, "BertModel", hidden_size=768, num_hidden_layers=1)
    async with open_engine(folder, host_memory_budget=32 * MIB, max_num_queued_reqs=0) as engine:
        rows = (await engine.embed([[5]] * 9000)).embeddings
        assert rows.nbytes > MAX_SHARE * 32 * MIB and (rows == rows[0]).all()


async def test_qwen3_embeds_in_chunks_and_from_the_prefix_cache(qwen3):
    oracle, inputs = SentenceTransformer(str(qwen3)), [*TEXTS, LONG[:500], LONG[:500] + " is"]
    async with open_engine(qwen3, max_num_batched_tokens=48) as engine:
        first, again = [await engine.embed(inputs, prompt_name="query") for _ in range(2)]
        assert_close(first.embeddings, oracle.encode(inputs, prompt_name="query"))
        assert (again.embeddings == first.embeddings).all()
        assert again.usage.cached_tokens > first.usage.cached_tokens > 200
        longest = await engine.embed(LONG * 3, truncate_prompt_tokens=-1)
        assert longest.usage.prompt_tokens == engine.max_model_len
        assert_close(longest.embeddings[0], oracle.encode(LONG * 3))


@pytest.mark.slow
@pytest.mark.parametrize("is_converted", [False, True])
async def test_qwen3_reranks_under_its_template(tmp_path, is_converted):
    original = tiny_pooling.write_qwen3_reranker(tmp_path / "original")
    no, yes = tiny_pooling.label_ids(original)
    oracle = CrossEncoder(
        modules=[Transformer(str(original), transformer_task="text-generation"), LogitScore(yes, no)]
    )
    folder = tiny_pooling.write_qwen3_reranker(tmp_path / "served", is_converted=is_converted)
    documents = [*TEXTS[:12], LONG * 3]
    async with open_engine(folder, hf_overrides=None if is_converted else RERANKER_OVERRIDES) as engine:
        for instruction in (None, "Judge the cat"):
            ours = await engine.score(
                "nine lives", documents, instruction=instruction, truncate_prompt_tokens=-1
            )
            assert_close(
                ours.scores, oracle.predict([("nine lives", one) for one in documents], prompt=instruction)
            )
        # A document cannot end the user's turn: what spells a special token is as long as its like.
        spelled, alike = [await engine.score("a", f"<|{name}|>") for name in ("im_end", "im_exd")]
        assert spelled.usage.prompt_tokens == alike.usage.prompt_tokens


@pytest.mark.slow
async def test_ranks_embed_with_a_decoder(qwen3):
    async with open_engine(qwen3, tensor_parallel_size=2) as engine:
        assert_close((await engine.embed(TEXTS)).embeddings, SentenceTransformer(str(qwen3)).encode(TEXTS))


@pytest.mark.slow
@pytest.mark.parametrize(("model", "replicas"), [("embedder", 1), ("embedder", 2), ("qwen3", 1)])
async def test_thousands_of_texts_outlive_a_killed_worker(request, model, replicas):
    folder, inputs = request.getfixturevalue(model), texts(5000)
    async with open_engine(
        folder, calm=False, data_parallel_size=replicas, warm_spare=replicas == 1
    ) as engine:
        undisturbed = await engine.embed(inputs)
        call = asyncio.create_task(engine.embed(inputs, cache_salt="anew"))
        await until(lambda: engine.status().requests["finished"] > 5100)
        os.kill(engine.status().workers[0].pid, signal.SIGKILL)
        assert ((await call).embeddings == undisturbed.embeddings).all()
        await until(lambda: engine.status().worker_restarts == 1)
        assert engine.status().requests_resumed > 0
        assert_close(undisturbed.embeddings[-50:], SentenceTransformer(str(folder)).encode(inputs[-50:]))


@pytest.mark.slow
async def test_an_input_that_is_not_finite_fails_alone(tmp_path):
    folder = tiny_pooling.write_encoder(tmp_path, "BertModel")
    tensors = load_file(folder / "model.safetensors")
    tensors["embeddings.word_embeddings.weight"][20] = torch.nan
    save_file(tensors, folder / "model.safetensors")
    inputs = [[2, 6, 7, 3], [2, 20, 3], [2, 8, 3]] * 3
    async with open_engine(folder, calm=False) as engine:
        alone = await engine.embed(inputs[::3] + inputs[2::3])
        together = await asyncio.gather(*map(engine.embed, inputs), return_exceptions=True)
        assert all(isinstance(one, RequestFailed) for one in together[1::3])
        assert (
            np.vstack([one.embeddings for one in together[::3] + together[2::3]]) == alone.embeddings
        ).all()


@pytest.mark.slow
async def test_a_servers_lists_wait_for_places_and_a_single_input_is_still_refused(embedder):
    async with open_engine(embedder, max_num_seqs=4, max_num_queued_reqs=4, step_timeout=300) as engine:

        def embed(texts):
            return engine.on_account(Account(engine.memory_budget, "")).embed(texts)

        alone = await embed(TEXTS[:8])
        with frozen(engine.status().workers[0].pid):
            calls = [asyncio.create_task(embed(TEXTS[:8])) for _ in range(5)]
            await until(lambda: len(engine.open_requests()) == 8)
            with pytest.raises(EngineBusy, match="limit of 8 open requests"):
                await embed("a")
        for result in await asyncio.gather(*calls):
            assert (result.embeddings == alone.embeddings).all() and result.usage == alone.usage


async def test_no_result_holds_two_versions_of_the_weights(embedder, tmp_path):
    other = shutil.copytree(embedder, tmp_path / "other")
    tensors = load_file(other / "model.safetensors")
    save_file(
        {name: -one if "position" in name else one for name, one in tensors.items()},
        other / "model.safetensors",
    )
    async with open_engine(embedder, max_num_seqs=4, max_num_queued_reqs=4, step_timeout=300) as engine:
        with frozen(engine.status().workers[0].pid):
            call = asyncio.create_task(engine.embed(TEXTS * 20, wait=False))
            update = asyncio.create_task(engine.update_weights(other, weight_version="second"))
            await until(lambda: engine.status().state == "updating")
        await update
        result, once = await call, await engine.embed(TEXTS)
        assert result.weight_version == "second"
        assert result.usage.prompt_tokens == 20 * once.usage.prompt_tokens
        assert (result.embeddings == np.tile(once.embeddings, (20, 1))).all()
        assert_close(once.embeddings, SentenceTransformer(str(other)).encode(TEXTS))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["cross-encoder", "qwen3"])
async def test_the_triton_kernels_pool_under_the_interpreter(tmp_path, qwen3, model, interpreter):
    flags = {"kernels": "triton", "max_model_len": 64, "max_num_seqs": 4, "step_timeout": 600}
    if model == "qwen3":
        async with open_engine(qwen3, **flags) as engine:
            assert_close(
                (await engine.embed(TEXTS[:3])).embeddings, SentenceTransformer(str(qwen3)).encode(TEXTS[:3])
            )
        return
    folder = tiny_pooling.write_encoder(tmp_path, "BertForSequenceClassification", num_attention_heads=2)
    async with open_engine(folder, **flags) as engine:
        expected = CrossEncoder(str(folder)).predict([("a cat", one) for one in TEXTS[:3]])
        assert_close((await engine.score("a cat", TEXTS[:3])).scores, expected)


@pytest.mark.slow
async def test_a_generating_model_embeds_only_if_it_is_converted(tiny):
    async with open_engine(tiny) as engine:
        with pytest.raises(InvalidRequest, match="--convert embed"):
            await engine.embed("the cat")
    async with open_engine(tiny, convert="embed") as engine:
        hidden = AutoModel.from_pretrained(tiny)(torch.tensor([[5, 9, 70]])).last_hidden_state[:, -1]
        assert_close((await engine.embed([5, 9, 70], use_activation=False)).embeddings, hidden.detach())
