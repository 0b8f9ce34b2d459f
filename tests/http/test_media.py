"""Pictures through the official SDKs, on each API: in a user's turn, in a tool's result, and behind a URL."""

import asyncio
import os
import signal
import sys
from contextlib import asynccontextmanager

import numpy as np
import openai
import pytest
import pytest_asyncio
from aiohttp import web
from aiohttp.test_utils import TestServer
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw, ImageFont

from ninelives.http import wire
from ninelives.http.responses import store
from tests.http.local import KEYS, open_site
from tests.router.asking import open_sdks
from tests.router.local import open_fleet
from tests.support.engines import open_engine
from tests.support.media import data_url, noise, saved
from tests.support.servers import run_server
from tests.support.tiny_vision import write_tiny_vision
from tests.support.vision_oracle import VisionOracle

pytestmark = pytest.mark.asyncio(loop_scope="module")

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What does the text say?"
FIRST, SECOND = (data_url(saved(noise(60, 40, seed))) for seed in (1, 2))


class Asker:
    """Each method asks about a picture, greedily, and returns the answer's text."""

    def __init__(self, sdks, max_tokens=24, **extra):
        self.sdks, self.max_tokens, self.extra = sdks, max_tokens, {"temperature": 0} | extra
        self.apis = [self.chat, self.responses, self.messages]

    async def chat(self, url, *, in_result=False):
        picture = {"type": "image_url", "image_url": {"url": url}}
        messages = [{"role": "user", "content": [picture, {"type": "text", "text": QUESTION}]}]
        if in_result:
            call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
            messages = [
                {"role": "user", "content": QUESTION},
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "tool_call_id": "a", "content": [picture]},
            ]
        chunks = await self.sdks.openai.chat.completions.create(
            model="m", messages=messages, max_tokens=self.max_tokens, stream=True, extra_body=self.extra
        )
        return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

    async def responses(self, url, *, in_result=False):
        picture = {"type": "input_image", "image_url": url, "detail": "auto"}
        items = [{"role": "user", "content": [picture, {"type": "input_text", "text": QUESTION}]}]
        if in_result:
            items = [
                {"role": "user", "content": QUESTION},
                {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "a", "output": [picture]},
            ]
        events = await self.respond(input=items, stream=True)
        return "".join([event.delta async for event in events if event.type == "response.output_text.delta"])

    async def respond(self, **fields):
        create = self.sdks.openai.responses.create
        return await create(model="m", max_output_tokens=self.max_tokens, extra_body=self.extra, **fields)

    async def messages(self, url, *, in_result=False):
        inline = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        picture = {
            "type": "image",
            "source": inline if url.startswith("data:") else {"type": "url", "url": url},
        }
        messages = [{"role": "user", "content": [picture, {"type": "text", "text": QUESTION}]}]
        if in_result:
            messages = [
                {"role": "user", "content": QUESTION},
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}],
                },
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "tool_use_id": "a", "content": [picture]}],
                },
            ]
        fields = {"model": "m", "messages": messages, "max_tokens": self.max_tokens, "extra_body": self.extra}
        async with self.sdks.anthropic.messages.stream(**fields) as stream:
            return "".join([text async for text in stream.text_stream])


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def engine(tmp_path_factory):
    folder = write_tiny_vision(tmp_path_factory.mktemp("model"), "qwen3_5")
    async with open_engine(
        folder,
        served_model_name="m",
        allowed_media_domains=["127.0.0.1"],
        limit_mm_per_prompt={"image": 2, "video": 0},
    ) as engine:
        yield engine


@asynccontextmanager
async def changing_picture():
    """Its URL gives FIRST once, and after that SECOND. Yields the URL, and a list with an entry a fetch."""
    fetches = []

    async def send(request):
        fetches.append(request.path)
        return web.Response(body=saved(noise(60, 40, min(len(fetches), 2))))

    app = web.Application()
    app.router.add_get("/", send)
    async with TestServer(app, host="127.0.0.1") as server:
        yield str(server.make_url("/")), fetches


@pytest.mark.parametrize("in_result", [False, True])
async def test_the_apis_agree_on_a_picture_and_tell_two_apart(engine, in_result):
    async with open_site(engine) as site, open_sdks(site.url, KEYS["ann"]) as sdks:
        apis = Asker(sdks, ignore_eos=True).apis
        first, second = [{await ask(url, in_result=in_result) for ask in apis} for url in (FIRST, SECOND)]
    assert len(first) == len(second) == 1
    assert first != second


async def test_a_broken_picture_is_a_400_in_the_words_of_each_api(engine):
    cut = data_url(saved(noise(60, 40))[:500])
    async with open_site(engine) as site, open_sdks(site.url, KEYS["ann"]) as sdks:
        for ask, field in zip(Asker(sdks).apis, ("messages", "input", "messages"), strict=True):
            with pytest.raises(Exception, match=f"400.*Image 1 in {field} is cut short"):
                await ask(cut)
        with pytest.raises(openai.BadRequestError, match="mm_processor_kwargs is not supported"):
            await Asker(sdks, mm_processor_kwargs={"max_pixels": 1 << 30}).chat(FIRST)


async def test_a_call_that_moves_to_another_server_does_not_fetch_its_picture_again(engine):
    async with open_fleet([engine] * 2) as front, open_sdks(front.url) as sdks:
        for moved, ask in enumerate(Asker(sdks, 200, ignore_eos=True).apis, 1):
            whole = await ask(FIRST)
            size_bytes = max(len(one.reply) for one in front.wires)
            async with changing_picture() as (url, fetches):
                front.cuts.append(len(FIRST) + 1000 + size_bytes // 8)  # after the record's opening
                assert await ask(url) == whole
            assert len(fetches) == 1
            assert await front.metric('calls_moved_total{cause="lost"}') == moved


async def test_a_stored_response_keeps_the_picture_that_it_saw(engine, tmp_path):
    async def second_turn(url):
        content = [{"type": "input_image", "image_url": url}]
        async with (
            open_site(engine, state_dir=str(tmp_path)) as site,
            open_sdks(site.url, KEYS["ann"]) as sdks,
        ):
            first = await Asker(sdks).respond(input=[{"role": "user", "content": content}], truncation="auto")
        async with (
            open_site(engine, state_dir=str(tmp_path)) as site,
            open_sdks(site.url, KEYS["ann"]) as sdks,
        ):
            later = await Asker(sdks).respond(input="And?", previous_response_id=first.id, top_logprobs=1)
        return later.usage.input_tokens, [one.logprob for one in later.output[0].content[0].logprobs]

    async with changing_picture() as (url, fetches):
        assert await second_turn(url) == await second_turn(FIRST) != await second_turn(SECOND)
    assert len(fetches) == 1


def turn(url):
    return {"role": "user", "content": [{"type": "input_image", "image_url": url}]}


async def test_files_that_no_record_can_hold_are_not_sent_to_the_router(engine, monkeypatch):
    async with open_fleet([engine]) as front, open_sdks(front.url) as sdks:
        monkeypatch.setattr(wire, "MAX_RECORD_BYTES", 5000)
        for ask in (Asker(sdks, 2).chat, Asker(sdks, 2).messages):
            async with changing_picture() as (url, _):
                answer = await ask(url)
            assert saved(noise(60, 40, 1)) not in front.wires[0].reply
            assert answer == await ask(FIRST)
        async with changing_picture() as (url, _):
            assert (await Asker(sdks).respond(input=[turn(url)])).output


async def test_stored_pictures_have_a_limit_of_their_own(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_CONVERSATION_BYTES", len(FIRST))
    monkeypatch.setattr(store, "MAX_IMAGE_BYTES", len(FIRST) * 3 // 2, raising=False)
    async with open_site(engine, state_dir=str(tmp_path)) as site, open_sdks(site.url, KEYS["ann"]) as sdks:
        first = await Asker(sdks).respond(input=[turn(FIRST)])
        with pytest.raises(openai.BadRequestError, match=r"images in input come to .* set store to false"):
            await Asker(sdks).respond(input=[turn(SECOND)], previous_response_id=first.id)
        await Asker(sdks).respond(input=[turn(SECOND)], previous_response_id=first.id, store=False)


async def test_a_wide_character_does_not_multiply_what_a_chats_pictures_are_charged(
    engine, tmp_path, monkeypatch
):
    monkeypatch.setattr(sys.modules[__name__], "QUESTION", "What is it? 🐈")
    url = data_url(saved(noise(1200, 1200), "BMP"))
    monkeypatch.setattr(engine.memory_budget, "limit_bytes", 11 * len(url))
    async with open_site(engine, state_dir=str(tmp_path)) as site, open_sdks(site.url, KEYS["ann"]) as sdks:
        for ask in Asker(sdks, 1).apis:
            await ask(url, in_result=True)
        first = await Asker(sdks, 1).respond(input=[turn(url), {"role": "user", "content": QUESTION}])
        await Asker(sdks, 1).respond(input="And?", previous_response_id=first.id)


async def test_truncation_drops_the_pictures_that_are_too_many(engine):
    turns = [turn(FIRST), turn(FIRST), turn(SECOND)]
    async with open_site(engine) as site, open_sdks(site.url, KEYS["ann"]) as sdks:
        with pytest.raises(openai.BadRequestError, match="Image 3 in input is one image too many"):
            await Asker(sdks).respond(input=turns)
        cut, kept = [await Asker(sdks).respond(input=one, truncation="auto") for one in (turns, turns[1:])]
    assert cut.usage.input_tokens == kept.usage.input_tokens


async def test_a_kind_with_a_limit_of_0_is_left_out_of_a_tools_result(engine):
    video = {"type": "video_url", "video_url": {"url": FIRST}}
    tokens = await engine.tokenize_chat([{"role": "tool", "content": [video]}])
    assert "video is left out" in engine.detokenize(tokens)
    assert engine.media_kinds == ("image",)


def drawn(words):
    picture = Image.new("RGB", (512, 256), "white")
    ImageDraw.Draw(picture).text((30, 80), words, "black", ImageFont.load_default(80))
    return picture


@pytest.mark.slow
async def test_smolvlm_reads_drawn_words_and_gives_the_logprobs_of_transformers_through_a_kill():
    """Each picture is one tile, and a step of 50 tokens ends inside the 64 of each."""
    flags = ["--served-model-name", "m", "--dtype", "float32", "--max-num-batched-tokens", "50"]
    flags += ["--mm-processor-kwargs", '{"do_image_splitting": false}', "--max-num-seqs", "4"]
    flags += ["--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}']
    pictures = [drawn("HELLO 42"), drawn("NINE CATS")]
    urls = [data_url(saved(picture)) for picture in pictures]
    question = {"type": "text", "text": "Copy this: one two one two one two. Then describe each picture."}
    with run_server(SMOLVLM, *flags, calm=False) as server:
        async with open_sdks(server.url) as sdks:
            for ask in Asker(sdks, 12).apis:
                assert "HELLO42" in (await ask(urls[0])).upper().replace(" ", "")
                assert "NINECATS" in (await ask(urls[1])).upper().replace(" ", "")
            content = [*({"type": "image_url", "image_url": {"url": url}} for url in urls), question]
            extra = {"return_token_ids": True, "ignore_eos": True}
            chunks = await sdks.openai.chat.completions.create(
                model="m",
                messages=[{"role": "user", "content": content}],
                max_tokens=60,
                temperature=0,
                logprobs=True,
                stream=True,
                extra_body=extra,
            )
            tokens, logprobs, worker = [], [], server.status()["workers"][0]["pid"]
            async for chunk in chunks:
                if scores := chunk.choices[0].logprobs:
                    if not tokens:
                        os.kill(worker, signal.SIGKILL)
                    tokens += chunk.choices[0].token_ids
                    logprobs += (one.logprob for one in scores.content)
        status = await asyncio.to_thread(server.status)
        assert (status["worker_restarts"], status["requests_resumed"]) == (1, 1)
    content = [*({"type": "image", "image": picture} for picture in pictures), question]
    oracle = VisionOracle(snapshot_download(SMOLVLM, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    prompt, expected = oracle.chat([{"role": "user", "content": content}], tokens, do_image_splitting=False)
    error = np.abs(expected[range(len(prompt) - 1, len(expected) - 1), tokens].numpy() - logprobs).max()
    print(f"{len(tokens)} logprobs are within {error:.1e}")
    assert len(tokens) == 60
    assert error < 2e-3
