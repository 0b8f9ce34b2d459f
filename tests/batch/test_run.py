"""A batch through the endpoints of one engine, in this process."""

import asyncio
import codecs
import errno
import json
import os

import pytest
import pytest_asyncio
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from ninelives import Engine, EngineBusy, EngineFailed, StartupError
from ninelives.actors.memory import MIB
from ninelives.batch import answers, lines, run
from ninelives.batch.input import open_input
from ninelives.batch.job import FREE_SETTINGS
from ninelives.batch.output import open_output
from ninelives.chaos.live.marks import Mark
from ninelives.config.server_settings import ServerSettings
from ninelives.config.settings import EngineSettings
from tests.batch.files import CHAT, by_id, read_lines, request, tokens_of, write_lines
from tests.faults.harness import harness_engine
from tests.support.adapters import write_adapter
from tests.support.tiny import write_tiny
from tests.support.tiny_pooling import edit_json, write_embedder

pytestmark = pytest.mark.asyncio(loop_scope="module")

DATED = "{{ strftime_now('%Y-%m-%d') }}{% for one in messages %}{{ one['content'] }}{% endfor %}"
SAID = [{"role": "user", "content": "Hi"}]
SAMPLED = [request(str(i), prompt="Once", max_tokens=6) for i in range(3)] + [
    request("chat", CHAT, messages=SAID, max_tokens=6)
]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine(tiny):
    sizes = {"max_num_seqs": 2, "num_gpu_blocks_override": 40, "host_memory_budget": 16 * MIB}
    async with harness_engine(tiny, chat_template=DATED, warm_spare=False, **sizes) as engine:
        yield engine


@pytest.fixture
def paths(tmp_path):
    return write_lines(tmp_path / "in.jsonl", SAMPLED), tmp_path / "out.jsonl"


async def run_batch(engine, source, target, **flags):
    server = ServerSettings(enable_prompt_tokens_details=True)
    with open_input(source) as requests, open_output(target, requests) as output:
        await run.run_batch(engine, requests, output, EngineSettings(**flags), server)
    return read_lines(target)


async def test_each_endpoint_answers_in_its_own_form_as_the_library_does(engine, paths):
    write_lines(
        paths[0],
        [
            request("chat", CHAT, messages=SAID, max_tokens=5, seed=3),
            request("text", prompt="Once", max_tokens=5, seed=3, model=engine.model),
            request("response", "/v1/responses", input="Hi", max_output_tokens=5, seed=3),
            request("in parts", prompt=["Once"] * 3, max_tokens=100, ignore_eos=True, logprobs=5),
        ],
    )
    written = await run_batch(engine, *paths)
    assert {(*line, *line["response"]) for line in written} == {
        ("id", "custom_id", "response", "error", "status_code", "request_id", "body")
    }
    assert {(line["response"]["status_code"], line["error"]) for line in written} == {(200, None)}
    bodies = {name: line["response"]["body"] for name, line in by_id(written).items()}
    reply, text = (
        await engine.chat(SAID, max_tokens=5, seed=3),
        await engine.generate("Once", max_tokens=5, seed=3),
    )
    assert ChatCompletion.model_validate(bodies["chat"]).choices[0].message.content == reply.text
    assert Completion.model_validate(bodies["text"]).choices[0].text == text.text
    assert Response.model_validate(bodies["response"]).output_text == reply.text
    assert len({tuple(choice["token_ids"]) for choice in bodies["in parts"]["choices"]}) == 3
    assert engine.memory_budget.used_bytes == 0


async def test_a_bad_line_gets_an_error_line_and_the_rest_run(engine, paths, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE_BYTES", 4000)
    monkeypatch.setattr("ninelives.batch.input.MAX_LINE_BYTES", 4000)
    good = request("good", prompt="Once", max_tokens=2)
    cases = [
        (b"[1, 2]", None, 400, "Line 1 is not a request"),
        (b'{"custom_id": "cut", "url": "/v1/comp', "cut", 400, "Line 2 is not valid JSON"),
        (
            json.dumps(request("latin", prompt="é"), ensure_ascii=False).encode("latin-1"),
            "latin",
            400,
            "UTF-8",
        ),
        (request("vast", prompt="x" * 20_000), "vast", 400, "longer than 4000 bytes"),
        ({"url": CHAT, "body": {}}, None, 400, "custom_id"),
        (good, "good", 200, ""),
        (good, None, 400, "Line 7 repeats the custom_id 'good' of line 6"),
        (request("url", "/v1/images"), "url", 400, "use one of /v1/chat/completions"),
        (good | {"custom_id": "get", "method": "GET"}, "get", 400, "use POST"),
        (good | {"custom_id": "body", "body": "Once"}, "body", 400, "must be a JSON object"),
        (request("stream", prompt="Once", stream=True), "stream", 400, "stream cannot be used"),
        (request("model", prompt="Once", model="other"), "model", 404, "does not exist"),
        (request("long", prompt="x" * 1000), "long", 400, "maximum context length"),
        (request("nan", prompt="Once", **Mark("non-finite").fields()), "nan", 500, "model failed"),
        (b"[" * 3000, None, 400, "Line 15 is not"),
    ]
    write_lines(paths[0], [case[0] for case in cases])
    written = sorted(await run_batch(engine, *paths), key=lambda line: int(line["id"].rpartition("-")[2]))
    for line, (_, custom_id, status, told) in zip(written, cases, strict=True):
        assert (line["custom_id"], line["response"]["status_code"]) == (custom_id, status), line
        assert status == 200 or (told in line["error"]["error"]["message"] and not line["response"]["body"])


async def test_a_file_cut_anywhere_is_finished_with_the_same_tokens_on_another_day(
    engine, paths, monkeypatch
):
    whole = await run_batch(engine, *paths)
    assert len({str(tokens) for tokens in tokens_of(whole).values()}) == len(SAMPLED)
    data, first = paths[1].read_bytes(), paths[1].read_bytes().index(b"\n") + 1
    for cut in (data[:3], data[:20], data[: first - 1]):
        paths[1].write_bytes(cut)
        assert tokens_of(await run_batch(engine, *paths)) == tokens_of(whole)
    monkeypatch.setattr(run, "read_local_time_s", lambda: 0)
    kept = b"".join(line for line in data.splitlines(keepends=True) if b'"chat"' not in line)
    for cut in (kept, kept + data[:3], kept + data[:60] + bytes(50), kept + bytes(50)):
        (moved := paths[1].with_name("moved.jsonl")).write_bytes(cut)
        assert tokens_of(await run_batch(engine, paths[0], moved)) == tokens_of(whole)
        assert moved.read_bytes().startswith(kept)
    fresh = tokens_of(await run_batch(engine, paths[0], paths[1].with_name("1970.jsonl"), seed=1))
    assert all(fresh[name] != tokens for name, tokens in tokens_of(whole).items())


async def test_an_untidy_file_is_the_same_job_as_a_clean_one(engine, paths):
    whole = await run_batch(engine, *paths)
    paths[0].write_bytes(codecs.BOM_UTF8 + paths[0].read_bytes().strip().replace(b"\n", b"\r\n \r\n"))
    assert await run_batch(engine, *paths, max_num_seqs=7, allowed_local_media_path="/pictures") == whole
    assert tokens_of(await run_batch(engine, paths[0], paths[1].with_name("new"))) == tokens_of(whole)
    assert set(EngineSettings.__struct_fields__) >= FREE_SETTINGS


@pytest.mark.parametrize(
    ("data", "told"),
    [
        (json.dumps(SAMPLED[0]).encode("utf-16"), "is UTF-16"),
        (json.dumps(SAMPLED).encode(), "one JSON array"),
        (json.dumps(SAMPLED, indent=2).encode(), "one JSON array"),
        (json.dumps(SAMPLED[0], indent=2).encode(), "several lines"),
        ("\r".join(map(json.dumps, SAMPLED)).encode(), "CR alone"),
    ],
    ids=["utf-16", "array", "indented array", "indented", "cr"],
)
async def test_a_file_of_another_kind_is_refused_with_the_cause(paths, data, told):
    paths[0].write_bytes(data)
    with pytest.raises(StartupError, match=told):
        await run_batch(None, *paths)
    assert not paths[1].exists()


async def test_the_output_of_another_job_is_left_as_it_is(engine, paths, tmp_path):
    source, target = paths
    await run_batch(engine, *paths)
    first, second, *_ = target.read_bytes().splitlines(keepends=True)
    other = write_lines(tmp_path / "other.jsonl", SAMPLED[1:])
    part = first + second[:70]
    for given, data, flags, told in (
        (other, part, {}, "other requests"),
        (other, first[:70], {}, "other requests"),
        (source, part, {"seed": 1}, "other flags"),
        (source, first.rstrip(), {"seed": 1}, "other flags"),
        (source, first + second.replace(b"-512-", b"-256-", 1).rstrip(), {}, "another job from line 2"),
        (source, part, {"dtype": "bfloat16"}, "other flags"),
        (source, first.replace(b"-512-", b"-256-", 1), {}, "--max-model-len 256"),
        (source, first + second.replace(b"-512-", b"-256-", 1), {}, "another job from line 2"),
        (source, first.replace(b"batch-v1", b"batch-v2"), {}, "format 2"),
        (source, first + first, {}, "twice"),
        (source, first[:90] + b"\n" + second, {}, "damaged at line 1"),
        (source, first + b"my notes", {}, "line 2 that run-batch did not write"),
        (source, source.read_bytes(), {}, "did not write"),
        (source, bytes(100), {}, "did not write"),
    ):
        target.write_bytes(data)
        with pytest.raises(StartupError, match=told):
            await run_batch(engine, given, target, **flags)
        assert target.read_bytes() == data
    (link := tmp_path / "link").symlink_to(source)
    with pytest.raises(StartupError, match="is the input too"):
        await run_batch(engine, source, link)
    target.unlink()
    with (
        open_input(source) as requests,
        open_output(target, requests),
        pytest.raises(StartupError, match="Another run"),
    ):
        await run_batch(engine, *paths)


async def test_a_full_disk_leaves_a_file_that_the_next_run_finishes(engine, paths, monkeypatch):
    write = os.write

    def fill(descriptor, data):
        if not bytes(data).startswith(b'{"id"'):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(descriptor, data[: 50 if paths[1].stat().st_size else None])

    with monkeypatch.context() as patch, pytest.raises(StartupError, match="No space left"):
        patch.setattr(os, "write", fill)
        await run_batch(engine, *paths)
    assert paths[1].read_bytes().count(b"\n") == 1 and not engine.open_requests()
    assert len(tokens_of(await run_batch(engine, *paths))) == len(SAMPLED)


async def test_a_request_that_is_turned_away_is_left_for_the_next_run(engine, paths, monkeypatch):
    async def busy(*_):
        raise EngineBusy("Not now.")

    with (
        monkeypatch.context() as patch,
        pytest.raises(EngineBusy, match="turning away 4 of the requests: Not now"),
    ):
        patch.setattr(answers, "call_locally", busy)
        patch.setattr(answers, "RETRY_S", 0)
        await run_batch(engine, *paths)
    assert not paths[1].read_bytes()


@pytest.mark.slow
async def test_lines_that_outgrow_the_memory_budget_together_all_get_answers(engine, paths):
    heavy = {"max_tokens": 1, "prompt_logprobs": 20, "n": 1}
    write_lines(paths[0], [request(str(i), prompt=[5 + i] * 200, **heavy) for i in range(24)])
    before = engine.memory_budget.shortages
    assert len(tokens_of(await run_batch(engine, *paths))) == 24
    assert engine.memory_budget.shortages > before


async def test_shared_prefixes_hit_though_the_cache_holds_only_two(engine, paths):
    prompts = [f"{letter * 256}{turn}" for turn in range(4) for letter in "abcdefgh"]
    write_lines(paths[0], [request(one[-2:], prompt=one, max_tokens=1) for one in prompts])
    usages = [line["response"]["body"]["usage"] for line in await run_batch(engine, *paths)]
    assert sum(one["prompt_tokens_details"]["cached_tokens"] for one in usages) == 8 * 3 * 256


@pytest.mark.slow
async def test_an_embedding_model_embeds_scores_and_reranks(paths, tmp_path):
    texts = ["one", "and two"]
    write_lines(
        paths[0],
        [
            request("embed", "/v1/embeddings", input=texts),
            request("score", "/score", text_1="one", text_2=texts),
            request("rerank", "/v1/rerank", query="one", documents=texts),
        ],
    )
    async with Engine.open(folder := write_embedder(tmp_path / "embedder"), warm_spare=False) as engine:
        bodies = {
            name: one["response"]["body"] for name, one in by_id(await run_batch(engine, *paths)).items()
        }
        vectors, scores = (await engine.embed(texts)).embeddings, (await engine.score("one", texts)).scores
    assert [one["embedding"] for one in bodies["embed"]["data"]] == vectors.tolist()
    assert [one["score"] for one in bodies["score"]["data"]] == scores
    assert [one["relevance_score"] for one in bodies["rerank"]["results"]] == scores
    edit_json(folder / "1_Pooling" / "config.json", pooling_mode="mean")
    async with Engine.open(folder, warm_spare=False) as engine:
        with pytest.raises(StartupError, match="another model"):
            await run_batch(engine, *paths)


@pytest.mark.slow
async def test_a_line_may_name_an_adapter_which_is_then_part_of_the_job(tiny, paths, tmp_path):
    greedy = {"max_tokens": 8, "temperature": 0}
    write_lines(
        paths[0],
        [request("base", prompt="Once", **greedy), request("tuned", prompt="Once", model="tuned", **greedy)],
    )
    async with Engine.open(tiny, enable_lora=True, warm_spare=False) as engine:
        await engine.load_lora_adapter("tuned", str(write_adapter(tiny, tmp_path / "one")))
        tokens = tokens_of(await run_batch(engine, *paths))
        tuned = await engine.generate("Once", adapter="tuned", **greedy)
        assert tokens["base"][1] != tokens["tuned"][1] == tuned.token_ids
        engine.unload_lora_adapter("tuned")
        await engine.load_lora_adapter("tuned", str(write_adapter(tiny, tmp_path / "two", seed=1)))
        with pytest.raises(StartupError, match="adapter"):
            await run_batch(engine, *paths)


@pytest.mark.slow
async def test_poison_gets_its_own_error_line_and_costs_the_others_no_token(engine, paths):
    calm = tokens_of(await run_batch(engine, *paths))
    write_lines(paths[0], [request("poison", prompt="Twice", **Mark("segfault").fields()), *SAMPLED])
    written = by_id(await run_batch(engine, paths[0], paths[1].with_name("poisoned")))
    assert written.pop("poison")["response"]["status_code"] == 422
    assert tokens_of(written.values()) == calm


@pytest.mark.slow
async def test_an_engine_that_ends_writes_no_error_and_another_model_cannot_go_on(engine, paths, tmp_path):
    folder = write_tiny(tmp_path / "model", seed=1)
    write_lines(paths[0], [request(str(i), prompt="Once", max_tokens=20) for i in range(200)])
    flags = {"served_model_name": (engine.model,), "chat_template": DATED, "max_num_seqs": 1}
    async with Engine.open(folder, warm_spare=False, **flags) as other:
        running = asyncio.create_task(run_batch(other, *paths))
        while not (paths[1].exists() and paths[1].stat().st_size):
            await asyncio.sleep(0.005)
        other._tree.close()
        with pytest.raises(EngineFailed):
            await running
    assert 0 < len(tokens_of(read_lines(paths[1]))) < 200
    with pytest.raises(StartupError, match="another model"):
        await run_batch(engine, *paths)
