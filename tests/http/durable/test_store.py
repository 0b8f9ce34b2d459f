"""What is stored, for whom and for how long, through the official SDK."""

import asyncio
import fcntl
import os
import re
import shutil
import sqlite3
import stat
import subprocess
import time
from contextlib import closing
from random import Random

import openai
import pytest

from ninelives import StartupError
from ninelives.http.responses.durable import schema
from ninelives.http.responses.durable.database import Database, Part
from tests.http.durable.sites import (
    ASK,
    LONG,
    contents,
    database,
    ended,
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


def holds(folder, text):
    """By another process, as any of this one's locks would go with a file that it closed."""
    return subprocess.run(["grep", "-rqaF", text, folder]).returncode == 0


def padded(size_bytes):
    return ASK | {"tools": [{"type": "web_search", "note": "x" * size_bytes}]}


async def test_after_a_restart_a_response_is_fetched_followed_and_referred_to(engine, state_home):
    async def follow_ups(responses):
        reference = [{"type": "item_reference", "id": first.output[0].id}, {"role": "user", "content": "On"}]
        asked = (LONG | {"previous_response_id": first.id}, LONG | {"input": reference})
        return [(await responses.create(**ask)).output_text for ask in asked]

    async with stored_site(engine, None) as site:
        first = await site.responses.create(**LONG)
        last = (await read_all(site.responses.create(**ASK, stream=True)))[-1]["response"]
        events = await read_all(site.responses.create(**LONG, background=True, stream=True))
        before = await follow_ups(site.responses)
        assert first.output_text not in before
    assert database(state_home / "ninelives").exists()
    async with stored_site(engine, None) as site:
        assert await site.responses.retrieve(first.id) == first
        assert (await site.responses.retrieve(last["id"])).to_dict() == last
        assert await follow_ups(site.responses) == before
        for after in range(len(events)):
            opening = site.responses.retrieve(events[0]["response"]["id"], stream=True, starting_after=after)
            assert await read_all(opening) == events[after + 1 :]


async def test_a_key_keeps_its_own_responses_when_keys_are_reordered_replaced_or_named(engine, tmp_path):
    async def readable(keys, named=()):
        async with stored_site(engine, tmp_path, api_key=keys, named_api_key=named) as site:
            return {
                key: [maker for maker, name in made.items() if await is_stored(site.of(key), name)]
                for key in (*keys, *(one.partition("=")[2] for one in named)) or ["any"]
            }

    async with stored_site(engine, tmp_path, api_key=("sk-a", "sk-b"), named_api_key=("n=sk-c",)) as site:
        made = {key: (await site.of(key).create(**ASK)).id for key in ("sk-a", "sk-b", "sk-c")}
        with pytest.raises(openai.NotFoundError):
            await site.of("sk-b").delete(made["sk-a"])
    assert await readable(("sk-b", "sk-a")) == {"sk-a": ["sk-a"], "sk-b": ["sk-b"]}
    assert await readable(("sk-new", "sk-b"), ("n=sk-d",)) == {
        "sk-new": [],
        "sk-b": ["sk-b"],
        "sk-d": ["sk-c"],
    }
    assert await readable((), ("key-2=sk-e",)) == {"sk-e": []}
    assert await readable((), ("m=sk-a", "m=sk-f")) == {"sk-a": ["sk-a"], "sk-f": ["sk-a"]}
    assert await readable(()) == {"any": []}
    assert not holds(tmp_path, "sk-a") and holds(tmp_path, made["sk-a"])


async def test_only_their_owner_can_read_the_files(engine, tmp_path):
    def modes():
        return {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}

    umask = os.umask(0)
    try:
        async with stored_site(engine, tmp_path / "state") as site:
            await site.responses.create(**ASK)
            assert modes() == {(True, 0o700), (False, 0o600)}
    finally:
        os.umask(umask)
    for path in (tmp_path / "state").rglob("*"):
        path.chmod(0o775)  # as a pod's fsGroup does
    async with stored_site(engine, tmp_path / "state"):
        assert modes() == {(True, 0o700), (False, 0o600)}


async def test_what_is_not_to_be_stored_writes_nothing(engine, tmp_path, state_home):
    async with stored_site(engine, tmp_path):
        pass
    before = contents(tmp_path)
    async with stored_site(engine, tmp_path) as site:
        assert not await is_stored(site.responses, (await site.responses.create(**ASK, store=False)).id)
        await read_all(site.responses.create(**ASK, store=False, stream=True))
        assert database(tmp_path).with_suffix(".sqlite-wal").stat().st_size == 0
    assert contents(tmp_path) == before
    async with stored_site(engine, "none") as site:
        assert await is_stored(site.responses, name := (await site.responses.create(**ASK)).id)
    async with stored_site(engine, "none") as site:
        assert not await is_stored(site.responses, name)
    assert not state_home.exists()


@pytest.mark.parametrize("kind", [{}, {"background": True, "stream": True}])
async def test_a_deleted_response_is_in_no_file_once_the_reply_has_come(engine, tmp_path, kind):
    secrets = {"input": "swordfish", "instructions": "mackerel"}
    async with stored_site(engine, tmp_path) as site, stored_site(engine, tmp_path) as other:
        kept = await site.responses.create(**ASK)
        with engine.steps(30 if kind else 999):
            opening = site.responses.create(**LONG | secrets | kind)
            name = (await read_some(opening, 2))[0]["response"]["id"] if kind else (await opening).id
            assert all(holds(tmp_path, text) for text in secrets.values())
            assert (await site.ask("ann", f"/v1/responses/{name}", method="DELETE"))[1]["deleted"]
            assert not any(holds(tmp_path, text) for text in secrets.values())
        await until(lambda: not engine.open_requests())
        assert [await is_stored(other.responses, one) for one in (name, kept.id)] == [False, True]
    assert not any(holds(tmp_path, text) for text in secrets.values())


async def test_no_text_is_left_behind_when_sqlite_moves_rows_between_pages(tmp_path):
    schema.prepare(path := tmp_path / "store.sqlite")
    random, kept, deleted = Random(0), [], []
    with closing(Database(path, 60, 1 << 30)) as store, store.transaction():
        for count in range(6000):
            text = f"<{count}>".encode()
            kept.append(
                (store.insert(str(count), [""], [Part("response", text * random.randint(1, 60))]), text)
            )
            while kept and random.random() < 0.47:
                number, text = kept.pop(random.randrange(len(kept)))
                store.delete(number)
                deleted.append(text)
    found = set(re.findall(rb"<\d+>", path.read_bytes()))
    assert kept[0][1] in found and found.isdisjoint(deleted)


async def test_a_response_expires_when_its_own_time_is_up_and_is_erased(engine, tmp_path):
    async with (
        stored_site(engine, tmp_path) as site,
        stored_site(engine, tmp_path, response_ttl=0.2) as brief,
    ):
        kept = await site.responses.create(**ASK)
        ((expires_at,),) = query(tmp_path, "SELECT expires_at FROM responses")
        assert round((expires_at - time.time()) / 3600) == 30 * 24
        with engine.steps(0):
            running = await brief.responses.create(**ASK, background=True)
            await read_some(brief.responses.create(**ASK, instructions="swordfish", stream=True), 0)
            await until(lambda: holds(tmp_path, "swordfish"))
            await until(lambda: not holds(tmp_path, "swordfish"))
            assert await is_stored(site.responses, running.id)
        await until(lambda: query(tmp_path, "SELECT id FROM responses") == [(kept.id,)])
        assert await is_stored(brief.responses, kept.id) and not await is_stored(brief.responses, running.id)


async def test_a_tenant_whose_share_is_full_is_still_answered_and_loses_nothing(engine, tmp_path, caplog):
    ask = padded(30_000)
    async with stored_site(engine, tmp_path, response_quota=120_000) as site:
        made = [await site.responses.create(**ask) for _ in range(4)]
        assert [(one.store, one.usage.output_tokens) for one in made] == [(True, 4)] * 3 + [(False, 4)]
        assert [await is_stored(site.responses, one.id) for one in made] == [True, True, True, False]
        async with asyncio.timeout(60):  # the first event says so once the room has been measured again
            while (events := await read_all(site.responses.create(**ask, stream=True)))[0]["response"][
                "store"
            ]:
                assert events[-1]["response"]["store"] is False
        assert events[-1]["response"]["store"] is False
        with pytest.raises(
            openai.APIStatusError, match="share of the store, 120000 bytes, is full"
        ) as refusal:
            await site.responses.create(**ask, background=True)
        assert (refusal.value.status_code, refusal.value.param) == (507, "background")
        assert (await site.of(KEYS["bob"]).create(**ask)).store
        await site.responses.delete(made[0].id)
        assert (await site.responses.create(**ask)).store
    assert caplog.text.count("the response store is full") == 1


async def test_on_a_disk_that_fills_the_largest_holder_is_refused_first(engine, tmp_path, monkeypatch):
    async with stored_site(engine, tmp_path) as site:
        first = await site.responses.create(**padded(900_000))
        nearly_full = shutil.disk_usage(tmp_path)._replace(total=8_000_000, free=1_800_000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
        assert not (await site.responses.create(**ASK)).store
        with pytest.raises(openai.APIStatusError, match="disk is full"):
            await site.responses.create(**ASK, background=True)
        assert (await site.of(KEYS["bob"]).create(**ASK)).store
        assert await is_stored(site.responses, first.id)


async def test_streams_run_to_their_end_while_nothing_can_be_written(engine, tmp_path):
    async with stored_site(engine, tmp_path) as site:
        alone = await site.responses.create(**LONG)
        with closing(sqlite3.connect(database(tmp_path), isolation_level=None)) as other:
            with engine.steps(0):
                name = (await site.responses.create(**LONG, background=True)).id
                following = await site.responses.create(**LONG, background=True, stream=True)
                other.execute("BEGIN IMMEDIATE")
            events = await read_all(site.responses.create(**LONG, stream=True))
            followed = [event.to_dict() async for event in following]
            assert text_of(events) == text_of(followed) == alone.output_text
            assert [one[-1]["response"]["store"] for one in (events, followed)] == [False, True]
            assert await site.responses.retrieve(alone.id) == alone
            result = await ended(site.responses, name)
        await until(lambda: query(tmp_path, "SELECT is_over FROM responses") == [(1,)] * 3)
    async with stored_site(engine, tmp_path) as site:
        assert not await is_stored(site.responses, events[0]["response"]["id"])
        assert await site.responses.retrieve(name) == result
        assert await read_all(site.responses.retrieve(followed[0]["response"]["id"], stream=True)) == followed


async def test_a_folder_that_cannot_be_written_is_refused_unless_it_is_the_default(
    engine, state_home, caplog
):
    state_home.write_text("A file is no folder, even for root.")
    with pytest.raises(StartupError, match=r"cannot be stored in .*use another --state-dir"):
        await stored_site(engine, state_home).__aenter__()
    async with stored_site(engine, None) as site:
        assert await is_stored(site.responses, (await site.responses.create(**ASK)).id)
    assert "so they stay in memory" in caplog.text


async def test_a_folder_that_another_machine_uses_is_refused(engine, tmp_path):
    (tmp_path / "responses").mkdir()
    (path := tmp_path / "responses" / "other.lock").write_text("another boot id")
    with path.open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(StartupError, match="another machine"):
            await stored_site(engine, tmp_path).__aenter__()
    async with stored_site(engine, tmp_path):
        assert not path.exists()
