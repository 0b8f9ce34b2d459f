"""Background responses when their server stops, and between two servers on one folder."""

import asyncio

import openai
import pytest

from ninelives.http.responses.durable import saved, takeover
from tests.http.durable.sites import (
    LONG,
    ended,
    gated_engine,
    is_stored,
    query,
    read_all,
    read_some,
    stored_site,
    text_of,
)
from tests.http.local import KEYS
from tests.support.engines import until

pytestmark = pytest.mark.asyncio(loop_scope="module")

STREAM = LONG | {"background": True, "stream": True}


async def leave_unfinished(engine, folder, ask=STREAM, **settings):
    """Returns the id, and the events that the client had when the server stopped."""
    with engine.steps(30):
        async with stored_site(engine, folder, **settings) as site:
            seen = await read_some(site.responses.create(**ask), 5)
            site.service.idle.set()  # or it would wait a while for the call
    return seen[0]["response"]["id"], seen


async def test_the_next_server_continues_with_the_same_events_under_another_name_for_the_key(
    engine, tmp_path
):
    ask, keys = STREAM | {"top_logprobs": 2, "instructions": "Be brief."}, (KEYS["ann"], KEYS["bob"])
    name, seen = await leave_unfinished(engine, tmp_path, ask, api_key=keys, named_api_key=())
    ((stored_deltas,),) = query(tmp_path, "SELECT deltas FROM responses")
    made = engine.status().tokens.output
    async with stored_site(engine, tmp_path, api_key=keys[::-1], named_api_key=()) as site:
        rest = await read_all(site.responses.retrieve(name, stream=True, starting_after=len(seen) - 1))
        assert 5 <= stored_deltas == 60 - (engine.status().tokens.output - made)
        unbroken = await read_all(site.responses.create(**ask))
        assert text_of(seen + rest) == text_of(unbroken) == (await ended(site.responses, name)).output_text
        assert [one.get("logprobs") for one in seen + rest] == [one.get("logprobs") for one in unbroken]
        assert rest[-1]["response"]["id"] == name
        assert rest[-1]["response"]["created_at"] == seen[0]["response"]["created_at"]
        assert not await is_stored(site.of(KEYS["bob"]), name)


async def test_another_server_follows_cancels_and_deletes_what_one_runs(engine, tmp_path):
    async with stored_site(engine, tmp_path) as one, stored_site(engine, tmp_path) as other:
        with engine.steps(30):
            begun = await asyncio.gather(*(read_some(one.responses.create(**STREAM), 2) for _ in range(3)))
            followed, cancelled, deleted = (seen[0]["response"]["id"] for seen in begun)
            assert await read_some(other.responses.retrieve(followed, stream=True), 2) == begun[0]
            assert (await other.responses.retrieve(followed)).status == "in_progress"
            with pytest.raises(openai.BadRequestError, match="still running"):
                await other.responses.create(**LONG, previous_response_id=followed)
            reply = await other.responses.cancel(cancelled)
            assert reply.status == "cancelled" and reply.output_text
            assert await one.responses.retrieve(cancelled) == reply
            assert (
                text_of(await read_all(other.responses.retrieve(cancelled, stream=True))) == reply.output_text
            )
            await other.responses.delete(deleted)
            await until(lambda: len(engine.open_requests()) == 1)
            assert not await is_stored(one.responses, deleted)
            following = [await site.responses.retrieve(followed, stream=True) for site in (one, other)]
        here, there = [[event.to_dict() async for event in events] for events in following]
        assert here == there and here[-1]["response"]["usage"]["output_tokens"] == 60


async def test_of_several_servers_only_one_continues_a_response(engine, tmp_path, caplog):
    caplog.set_level("INFO", "ninelives")
    name, _ = await leave_unfinished(engine, tmp_path)
    async with stored_site(None, tmp_path) as one, stored_site(None, tmp_path) as other:
        one.service.loaded = other.service.loaded = engine
        assert await ended(one.responses, name) == await ended(other.responses, name)
    assert caplog.text.count("background response continued") == 1


async def test_a_server_of_another_model_never_continues_one_and_in_the_end_fails_it(
    engine, tmp_path, monkeypatch
):
    async with gated_engine(tmp_path / "model", seed=1) as stranger:
        name, seen = await leave_unfinished(engine, tmp_path)
        async with stored_site(stranger, tmp_path) as site:
            await until(lambda: query(tmp_path, "SELECT orphaned_at FROM responses") != [(None,)])
            assert (await site.responses.retrieve(name)).status == "in_progress"
            async with stored_site(engine, tmp_path):
                assert (await ended(site.responses, name)).usage.output_tokens == 60
            name, seen = await leave_unfinished(engine, tmp_path)
            monkeypatch.setattr(saved, "ORPHAN_WAIT_S", 0)
            events = await read_all(site.responses.retrieve(name, stream=True))
            assert text_of(events).startswith(text_of(seen)) and events[-1]["type"] == "response.failed"
            assert "same model" in (await site.responses.retrieve(name)).error.message
        assert stranger.status().tokens.output == 0


async def test_one_whose_key_is_gone_is_not_continued_and_one_with_no_server_can_be_cancelled(
    engine, tmp_path
):
    name, _ = await leave_unfinished(engine, tmp_path)
    async with stored_site(engine, tmp_path, named_api_key=("eve=key",)):
        await until(lambda: query(tmp_path, "SELECT orphaned_at FROM responses") != [(None,)])
        assert not engine.open_requests()
    async with stored_site(None, tmp_path) as loading:
        assert (await loading.responses.cancel(name)).status == "cancelled"


@pytest.mark.parametrize(
    ("deaths", "status"), [(takeover.SUSPECT_DEATHS, "incomplete"), (takeover.MAX_DEATHS, "failed")]
)
async def test_one_whose_servers_keep_dying_waits_for_one_that_stays_up_and_in_the_end_fails(
    engine, tmp_path, monkeypatch, deaths, status
):
    suspect, _ = await leave_unfinished(engine, tmp_path)
    await engine.generate("Hi", max_tokens=1)  # sets the gate's count to zero
    other, _ = await leave_unfinished(engine, tmp_path, named_api_key=(f"eve={KEYS['ann']}",))
    query(tmp_path, f"UPDATE responses SET server = 'dead', deaths = {deaths - 1} WHERE id = '{suspect}'")
    monkeypatch.setattr(takeover, "SUSPECT_WAIT_S", 1e9)
    async with stored_site(engine, tmp_path, named_api_key=(f"ann={KEYS['ann']}", "eve=key")) as site:
        await ended(site.of("key"), other)
        assert query(tmp_path, "SELECT server FROM responses WHERE NOT is_over") == [("dead",)]
        monkeypatch.setattr(takeover, "SUSPECT_WAIT_S", 0)
        assert (await ended(site.responses, suspect)).status == status
