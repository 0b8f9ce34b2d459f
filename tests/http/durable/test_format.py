"""Every release opens the stores of those before it, and leaves alone what it cannot open."""

import json
import os
import shutil
from pathlib import Path

import openai
import pytest

from ninelives import StartupError
from ninelives.http.responses.durable.schema import PAGE_BYTES, VERSION
from ninelives.messages.weights import weight_version
from tests.http.durable.sites import ASK, contents, database, query, read_all, stored_site, text_of

pytestmark = pytest.mark.asyncio(loop_scope="module")

HERE = Path(__file__).parent


def copy_of(version, folder):
    database(folder).parent.mkdir()
    return Path(shutil.copy(HERE / f"version_{version}.sqlite", database(folder)))


@pytest.mark.parametrize("version", range(1, VERSION + 1))
async def test_the_store_of_each_version_opens_whole(engine, tmp_path, monkeypatch, version):
    """The JSON beside each file is what its clients were told. Neither is ever written again."""
    copy_of(version, tmp_path)
    told = json.loads((HERE / f"version_{version}.json").read_text())
    assert len(query(tmp_path, "SELECT id FROM responses")) == len(told["responses"])
    tree, same = engine._tree, weight_version(0, told["fingerprint"])
    monkeypatch.setattr(tree.switchboard.weights, "version", same)
    monkeypatch.setattr(tree.requests, "weights", same)
    for one in told["responses"]:
        keys = {name: tuple(values) for name, values in one["settings"].items()}
        async with stored_site(engine, tmp_path, **keys) as site:
            responses = site.of(one["key"])
            if seen := one.get("events"):
                events = await read_all(responses.retrieve(one["id"], stream=True))
                assert events[: len(seen)] == seen
                assert text_of(events) == (await responses.retrieve(one["id"])).output_text
                assert events[-1]["response"]["usage"]["output_tokens"] == one["output_tokens"]
            else:
                assert (await responses.retrieve(one["id"])).to_dict() == one["response"]
                counted = await responses.input_tokens.count(input="On", previous_response_id=one["id"])
                assert counted.input_tokens > one["response"]["usage"]["input_tokens"]


async def test_a_newer_store_is_refused_by_its_version_and_left_as_it_is(tmp_path):
    copy_of(VERSION, tmp_path)
    query(tmp_path, f"PRAGMA user_version = {VERSION + 1}")
    before = database(tmp_path).read_bytes()
    with pytest.raises(StartupError, match=rf"store.sqlite has version {VERSION + 1} .* version {VERSION};"):
        await stored_site(None, tmp_path).__aenter__()
    assert database(tmp_path).read_bytes() == before


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def page_of_the_responses(path):
    ((page,),) = query(path.parents[1], "SELECT rootpage FROM sqlite_master WHERE name = 'responses'")
    return (page - 1) * PAGE_BYTES


DAMAGE = {
    "empty": lambda path: os.truncate(path, 0),
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
    "header": lambda path: overwrite(path, 0, b"?" * 100),
    "page": lambda path: overwrite(path, page_of_the_responses(path), b"?" * PAGE_BYTES),
    "table": lambda path: query(path.parents[1], "DROP TABLE parts"),
    "another program's": lambda path: query(path.parents[1], "PRAGMA application_id = 0"),
    "only a log": lambda path: path.rename(path.with_suffix(".sqlite-wal")),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_a_damaged_store_is_reported_and_kept_even_in_the_default_folder(state_home, damage):
    (folder := state_home / "ninelives").mkdir(parents=True)
    DAMAGE[damage](copy_of(VERSION, folder))
    before = contents(folder)
    with pytest.raises(StartupError, match=r"store.sqlite is damaged \(.+\), and was left as it is"):
        await stored_site(None, None).__aenter__()
    assert {name: data for name, data in contents(folder).items() if data or name in before} == before


async def test_a_changed_byte_is_never_served(engine, tmp_path, caplog):
    async with stored_site(engine, tmp_path) as site:
        bad, good = [await site.responses.create(**ASK, metadata={"to": to}) for to in ("Alice", "Bob")]
    overwrite(database(tmp_path), database(tmp_path).read_bytes().index(b"Alice"), b"Alike")
    async with stored_site(engine, tmp_path) as site:
        with pytest.raises(openai.InternalServerError, match="damaged"):
            await site.responses.retrieve(bad.id)
        assert await site.responses.retrieve(good.id) == good
    assert "a stored response is damaged" in caplog.text


async def test_damage_that_is_found_later_stops_all_writing_and_no_call(
    engine, tmp_path, caplog, monkeypatch
):
    async with stored_site(engine, tmp_path) as site:
        name = (await site.responses.create(**ASK)).id
    DAMAGE["page"](database(tmp_path))
    before = database(tmp_path).read_bytes()
    monkeypatch.setattr("ninelives.http.responses.durable.schema._check", lambda *_: None)  # as if too large
    async with stored_site(engine, tmp_path) as site:
        with pytest.raises(openai.InternalServerError, match="damaged"):
            await site.responses.retrieve(name)
        assert (await site.responses.create(**ASK)).store is False
        with pytest.raises(openai.InternalServerError, match="damaged"):
            await site.responses.create(**ASK, background=True)
    assert database(tmp_path).read_bytes() == before and "store is damaged" in caplog.text
