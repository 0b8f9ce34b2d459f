"""Adapters over HTTP: on every API, under the admin key, behind the router, and on real weights."""

import asyncio
import json
import os
import shutil
import signal

import openai
import pytest

from ninelives.config.settings import EngineSettings
from ninelives.engine import open_engine
from tests.http import scripted
from tests.http.durable.sites import LONG, ended, read_some, stored_site
from tests.http.local import open_site
from tests.router.local import open_fleet
from tests.support.adapters import FOUR, peft_logprobs, write_adapter
from tests.support.engines import SMOL, until
from tests.support.servers import run_server

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK, of completions

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "temperature": 0}


@pytest.fixture(scope="module")
def folders(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return [str(write_adapter(tiny, folder / str(seed), seed, 1.0, **FOUR["every"])) for seed in range(2)]


def open_gated(model, folder, **flags):
    """A file in the model's folder can hold its steps back."""
    settings = EngineSettings(
        warm_spare=False,
        served_model_name=("base",),
        enable_lora=True,
        lora_modules=(f"mine={folder}",),
        **flags,
    )
    return open_engine(str(model), settings, (scripted.MODULE, "worker"))


async def test_every_api_takes_an_adapter_as_its_model_and_only_the_admin_loads_one(tiny, folders):
    async with open_gated(tiny, folders[0]) as engine, open_site(engine, admin_key="boss") as site:
        load = {"lora_name": "new", "lora_path": folders[1]}
        assert (await site.ask("ann", "/v1/load_lora_adapter", load))[0] == 403
        assert await site.ask("boss", "/v1/load_lora_adapter", load) == (
            200,
            "Success: LoRA adapter 'new' added successfully.",
        )
        for change in (
            {},
            {"lora_name": "base"},
            *({"lora_name": "x", "lora_path": path} for path in ("", "/\0", str(tiny))),
        ):
            assert (await site.ask("boss", "/v1/load_lora_adapter", load | change))[0] == 400
        cards = (await site.ask("ann", "/v1/models"))[1]["data"]
        assert [(card["id"], card["root"], card["parent"]) for card in cards[1:]] == [
            ("mine", folders[0], "base"),
            ("new", folders[1], "base"),
        ]
        texts = set()
        for name in ("base", "mine", "new"):
            result = await engine.chat(**CHAT, adapter=None if name == "base" else name)
            texts.add(text := result.choices[0].text)
            asked = {"input": "Hello", "max_output_tokens": 8, "temperature": 0}
            completion = CHAT | {"prompt": await engine.tokenize_chat(CHAT["messages"]), "messages": None}
            for path, body in (
                ("/v1/chat/completions", CHAT),
                ("/v1/messages", CHAT),
                ("/v1/responses", asked),
                ("/v1/completions", completion),
            ):
                reply = (await site.ask("ann", path, body | {"model": name}))[1]
                assert reply["model"] == name and json.dumps(text) in json.dumps(reply), path
            rendered = (await site.ask("ann", "/v1/chat/completions/render", CHAT | {"model": name}))[1]
            generated = (await site.ask("ann", "/inference/v1/generate", rendered))[1]
            assert generated["choices"][0]["token_ids"] == result.choices[0].token_ids
            for path in ("/tokenize", "/v1/messages/count_tokens"):
                assert (await site.ask("ann", path, CHAT | {"model": name}))[0] == 200
        assert len(texts) == 3
        async with engine.stream([5], adapter="new"):
            assert (
                'max_lora="4",running_lora_adapters="' in engine.metrics()
                and '_adapters="new"' in engine.metrics()
            )
        unloads = [await site.ask("boss", "/v1/unload_lora_adapter", {"lora_name": "new"}) for _ in range(2)]
        assert [status for status, _ in unloads] == [200, 404]
        assert (await site.ask("ann", "/v1/chat/completions", CHAT | {"model": "new"}))[0] == 404


@pytest.mark.slow
async def test_a_call_goes_on_only_where_its_adapter_has_the_same_weights(tiny, folders, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    body = {
        "model": "mine",
        "prompt": "the",
        "max_tokens": 200,
        "ignore_eos": True,
        "seed": 1,
        "stream": True,
    }

    async def text_of(front, **changes):
        events = (await front.ask("", "/v1/completions", body | changes))[1].split("data: ")[1:-1]
        return "".join(json.loads(event)["choices"][0]["text"] for event in events)

    async with open_gated(model, folders[0]) as one, open_gated(model, folders[1]) as other:
        options = {"adapter": "mine", "max_tokens": 200, "ignore_eos": True, "seed": 1}
        wholes = [(await engine.generate("the", **options)).text for engine in (one, other)]
        await one.load_lora_adapter("only", folders[0])
        async with open_fleet([other, one, other, one]) as front:
            assert [await text_of(front, model="only") for _ in range(2)] == wholes[:1] * 2
            for seed in range(40):  # until one has been offered to a server with other weights
                front.cuts.append(6000)
                assert await text_of(front, cache_salt=str(seed)) in wholes
                if any(b"another adapter" in wire.reply for wire in front.wires):
                    break
                await until(lambda: len(front.service.servers.ready) == 4)
            else:
                pytest.fail("no server refused a record")

        for successor, status in ((one, "incomplete"), (other, "failed")):
            scripted.write(gate := model / scripted.STEPS, 10)
            async with stored_site(one, tmp_path / status) as site:
                opening = site.responses.create(**LONG | {"model": "mine"}, background=True, stream=True)
                name = (await read_some(opening, 2))[0]["response"]["id"]
            gate.unlink()
            async with stored_site(successor, tmp_path / status) as site:
                response = await ended(site.responses, name)
                assert (response.status, response.model) == (status, "mine")
                if response.error:
                    assert "another adapter" in response.error.message
                else:
                    assert (
                        response.output_text
                        == (await site.responses.create(**LONG | {"model": "mine"})).output_text
                    )


@pytest.mark.slow
async def test_four_adapters_on_real_weights_match_peft_through_a_killed_worker(tmp_path):
    adapters = {
        name: write_adapter(SMOL, tmp_path / name, seed, 0.05 if name == "vocabulary" else 0.3, **config)
        for seed, (name, config) in enumerate(FOUR.items())
    }
    modules = [f"{name}={path}" for name, path in adapters.items()]
    flags = ("--dtype", "float32", "--kv-cache-memory-bytes", "64M", "--max-model-len", 256, "--enable-lora")
    prompt, has_begun = [6403, 1980, 253, 655, 28, 665, 436, 253], asyncio.Event()

    async def complete(name):
        tokens, logprobs, extra = [], [], {"ignore_eos": True, "return_token_ids": True}
        asked = {"prompt": prompt, "max_tokens": 40, "seed": 1, "logprobs": 0, "extra_body": extra}
        async for chunk in await client.completions.create(model=name, stream=True, **asked):
            assert chunk.model == name
            tokens += chunk.choices[0].token_ids
            logprobs += chunk.choices[0].logprobs.token_logprobs
            if len(tokens) > 15:
                has_begun.set()
        return tokens, logprobs

    with run_server(SMOL, *flags, "--lora-modules", *modules, calm=False) as server:
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0) as client:
            answers = asyncio.gather(*map(complete, adapters))
            await asyncio.wait_for(has_begun.wait(), 120)
            os.kill(server.status()["workers"][0]["pid"], signal.SIGKILL)
            found = await answers
        assert server.status()["requests_resumed"] == 4
    for folder, (tokens, logprobs) in zip(adapters.values(), found, strict=True):
        expected, base = (peft_logprobs(SMOL, one, [prompt + tokens])[0][-40:] for one in (folder, None))
        assert logprobs == pytest.approx(expected, abs=1e-3)
        assert logprobs != pytest.approx(base, abs=0.02)
