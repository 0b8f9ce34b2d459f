"""A trainer's routes, and what an update or a pause does to the APIs, the router and stored responses."""

import asyncio
import signal
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
import openai
import pytest

from ninelives.http.responses.durable import saved
from tests.faults.harness import frozen
from tests.http.durable.sites import ended, gated_engine, query, stored_site
from tests.http.durable.test_takeover import leave_unfinished
from tests.http.local import open_site
from tests.router.asking import HELLO, open_sdks
from tests.router.local import open_fleet
from tests.support.engines import open_engine, until
from tests.support.servers import run_server
from tests.support.tiny import write_tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]  # the SDK, of completions

ADMIN = "admin-secret"
SHORT = {"prompt": "the", "max_tokens": 2}


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("other"), seed=1)


@asynccontextmanager
async def admin_site(model, **flags):
    async with (
        open_engine(model, served_model_name="m", **flags) as engine,
        open_site(engine, admin_key=ADMIN, named_api_key=(), state_dir="none") as site,
    ):
        site.post = lambda path, body=None: site.ask(ADMIN, path, body, "POST")
        yield site


async def versions(site, sdks):
    """What each API says, plain and streamed."""
    chat, first = {"model": "m", "messages": HELLO, "max_tokens": 3}, sdks.openai
    asked = {"model": "m", "input": "Hello", "max_output_tokens": 3}
    replies = [
        await first.chat.completions.create(**chat),
        await first.completions.create(model="m", **SHORT),
        await first.responses.create(**asked),
        await sdks.anthropic.messages.create(**chat),
        *[one async for one in await first.chat.completions.create(**chat, stream=True)],
        *[one async for one in await first.completions.create(model="m", **SHORT, stream=True)],
    ]
    events = [one async for one in await first.responses.create(**asked, stream=True)]
    async with sdks.anthropic.messages.stream(**chat) as stream:
        replies += [events[0].response, events[-1].response, await stream.get_final_message()]
    _, tokens = await site.ask(
        "", "/inference/v1/generate", {"token_ids": [5], "sampling_params": {"max_tokens": 2}}
    )
    return {one.weight_version for one in replies} | {tokens["weight_version"]}


async def test_every_api_names_the_weights_and_a_bad_folder_is_a_400(tiny, other):
    async with admin_site(tiny) as site, open_sdks(site.url) as sdks:
        assert await versions(site, sdks) == {site.service.engine.fingerprint[:12]}
        status, refusal = await site.post("/update_weights", {"folder": str(other / "none")})
        assert (status, refusal["error"]["param"]) == (400, "folder")
        body = {"folder": str(other), "weight_version": "step-7"}
        assert await site.post("/update_weights", body) == (200, {"weight_version": "step-7"})
        assert (
            await versions(site, sdks) == {"step-7"} == {(await site.ask("", "/engine"))[1]["weight_version"]}
        )
        metrics = (await site.ask("", "/metrics"))[1]
        assert 'ninelives:weights_info{weight_version="step-7"} 1.0' in metrics
        assert 'ninelives:weight_updates_total{outcome="failed"} 1.0' in metrics


async def test_a_paused_or_sleeping_server_is_healthy_and_not_ready_and_its_calls_wait(tiny):
    async with admin_site(tiny, enable_sleep_mode=True) as site:

        async def probes():
            asked = ("/health", "/ready", "/is_paused", "/is_sleeping")
            health, ready, paused, sleeping = [await site.ask(ADMIN, path) for path in asked]
            return health[0], ready[0], paused[1]["is_paused"], sleeping[1]["is_sleeping"]

        for path in ("/pause?mode=later", "/pause?clear_cache=maybe", "/sleep?level=3", "/wake_up?tags=kv"):
            assert (await site.post(path))[0] == 400
        assert await site.post("/pause?mode=keep&clear_cache=False") == (200, {"status": "paused"})
        waiting = asyncio.create_task(site.ask("", "/v1/completions", SHORT))
        await until(lambda: site.service.engine.status().requests["preparing"])
        assert await probes() == (200, 503, True, False)
        assert await site.post("/sleep?level=2") == (200, {"status": "sleeping", "level": 2})
        assert await site.post("/resume") == (200, {"status": "resumed"})
        assert await probes() == (200, 503, False, True)
        assert 'sleep_state="discard_all"} 1.0' in (await site.ask("", "/metrics"))[1]
        assert (await site.post("/scale_elastic_ep", {"new_data_parallel_size": 2}))[0] == 503
        assert await site.post("/wake_up?tags=weights") == (200, {"status": "sleeping"})
        assert not waiting.done()
        assert await site.post("/wake_up?tags=weights&tags=kv_cache") == (200, {"status": "awake"})
        assert (await waiting)[0] == 200
        assert await probes() == (200, 200, False, False)
        assert await site.post("/reset_prefix_cache?reset_running_requests=true") == (200, {"success": True})
        assert (await site.post("/pause", {"mode": "later"}))[0] == 400
        assert await site.post("/sleep", {"level": 0}) == (200, {"status": "sleeping", "level": 0})
        assert await site.post("/wake_up", {"tags": ["weights"]}) == (200, {"status": "sleeping"})
        assert await site.post("/wake_up", {}) == (200, {"status": "awake"})


async def test_a_routed_stream_goes_on_only_with_its_own_weights_and_keeps_their_name(tiny, other):
    ask = {"model": "m", "prompt": "the", "max_tokens": 100, "extra_body": {"ignore_eos": True}, "seed": 1}
    async with (
        open_engine(tiny, served_model_name="m") as first,
        open_engine(other, served_model_name="m") as second,
        open_fleet([first, second], wait_timeout_s=1) as front,
        open_sdks(front.url) as sdks,
    ):
        whole = (await first.generate("the", max_tokens=100, ignore_eos=True, seed=1)).text

        async def lose_the_first_server():
            """The second is paused as the call begins, so the router passes it over."""
            front.wires[0].is_down = False
            await second.pause()
            await until(lambda: [one.state for one in front.service.servers.listed] == ["ready", "unready"])
            front.cuts.append(3000)
            chunks = await sdks.openai.completions.create(**ask, stream=True)
            front.wires[0].is_down = True
            await second.resume()
            return [chunk async for chunk in chunks]

        await second.update_weights(tiny, weight_version="another name")
        chunks = await lose_the_first_server()
        assert second.status().tokens.output
        assert "".join(one.choices[0].text for one in chunks) == whole
        assert {one.weight_version for one in chunks} == {first.weight_version}
        await second.update_weights(other)
        with pytest.raises(openai.APIError, match="No server with this call's model"):
            await lose_the_first_server()


async def test_a_stored_response_is_not_continued_with_new_weights(other, tmp_path, monkeypatch):
    monkeypatch.setattr(saved, "ORPHAN_WAIT_S", 0)
    async with gated_engine(tmp_path / "model") as engine:
        name, _ = await leave_unfinished(engine, tmp_path)
        old = engine.weight_version
        await engine.update_weights(other)
        async with stored_site(engine, tmp_path) as site:
            response = await ended(site.responses, name)
        assert (response.status, response.weight_version) == ("failed", old)


async def test_a_stored_response_that_is_taken_over_during_an_update_is_left_to_its_weights(other, tmp_path):
    async with gated_engine(tmp_path / "model") as engine:
        name, _ = await leave_unfinished(engine, tmp_path)
        async with AsyncExitStack() as stack:
            with frozen(engine.status().workers[0].pid):
                await stack.enter_async_context(engine.stream([5], max_tokens=1))  # the update waits for it
                update = asyncio.create_task(engine.update_weights(other))
                await until(lambda: engine.status().state == "updating")
                site = await stack.enter_async_context(stored_site(engine, tmp_path))
                await until(lambda: engine.status().requests["preparing"])
            await update
            await until(lambda: query(tmp_path, "SELECT is_over OR orphaned_at FROM responses") == [(1,)])
            assert (await site.responses.retrieve(name)).status == "in_progress"
            await engine.update_weights(tmp_path / "model")
            assert (await ended(site.responses, name)).usage.output_tokens == 60


async def test_sigterm_does_not_wait_for_the_calls_of_a_paused_server(tiny):
    with run_server(tiny, "--admin-key", ADMIN, "--shutdown-timeout", 600) as server:
        async with aiohttp.ClientSession(server.url) as session:
            (await session.post("/pause", headers={"x-api-key": ADMIN})).release()
            waiting = asyncio.ensure_future(session.post("/v1/completions", json=SHORT))
            await until(lambda: server.status()["requests"]["preparing"])
            server.process.send_signal(signal.SIGTERM)
            async with await asyncio.wait_for(waiting, 60) as reply:
                assert reply.status == 503
        assert server.process.wait(60) == 0
