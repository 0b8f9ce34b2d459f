"""Real servers on one folder, which are killed, frozen, stopped and denied the disk."""

import os
import resource
import signal
import sqlite3
from contextlib import closing

import openai
import pytest

from benchmarks import durability
from tests.http.durable.sites import ASK, database, query, text_of
from tests.http.stage import WEATHER, Stage, call, clients
from tests.support.servers import run_server

TOOLS = [{"type": "function", "name": "weather", "parameters": WEATHER, "strict": False}]
BACKGROUND = {"model": "m", "input": "Hello", "background": True, "stream": True}


def read(events, count=None):
    with events:
        return [
            event.to_dict() for event in (events if count is None else (next(events) for _ in range(count)))
        ]


def takeovers(server):
    return [event for event in server.events() if event["event"] == "background response continued"]


@pytest.mark.slow
def test_a_client_that_was_ahead_of_the_disk_at_a_kill_misses_and_repeats_nothing(tmp_path):
    stage, flags = Stage(tmp_path / "model"), ("--state-dir", tmp_path)
    stage.say("Let me see.</think>I will look." + call("weather", city="Oslo") + call("weather", city="Rome"))
    with stage.serve(*flags, "--no-warm-spare", calm=False):
        with stage.steps(5) as allow:
            events = stage.openai.responses.create(**BACKGROUND, tools=TOOLS)
            stage.server.wait_for(lambda: query(tmp_path, "SELECT deltas FROM responses") == [(5,)])
            resource.prlimit(stage.server.process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
            allow(999)
            seen = read(events)[:-4]
        stage.server.process.kill()
    assert query(tmp_path, "SELECT deltas, is_over FROM responses") == [(5, 0)]
    with stage.serve(*flags):
        name, retrieve = seen[0]["response"]["id"], stage.openai.responses.retrieve
        rest = read(retrieve(name, stream=True, starting_after=len(seen) - 1))
        assert seen + rest == read(retrieve(name, stream=True)) and len(rest) == 4
        assert [item.type for item in retrieve(name).output] == [
            "reasoning",
            "message",
            *["function_call"] * 2,
        ]
        assert [event["tokens"] for event in takeovers(stage.server)] == [5]


@pytest.mark.slow
def test_a_live_server_keeps_its_responses_even_frozen_and_a_stopped_one_leaves_them(tmp_path):
    one, other = Stage(tmp_path / "one"), Stage(tmp_path / "other")
    for stage in (one, other):
        stage.say("</think>" + "x" * 40)
    flags = ("--state-dir", tmp_path, "--shutdown-timeout", 0, "--no-warm-spare")
    with one.serve(*flags, calm=False), other.serve(*flags), one.steps(0) as allow:
        cancelled = one.openai.responses.create(**BACKGROUND | {"stream": False}).id
        events = one.openai.responses.create(**BACKGROUND)
        allow(10)
        seen = [next(events).to_dict() for _ in range(6)]
        with closing(sqlite3.connect(database(tmp_path))) as connection:
            connection.execute("BEGIN IMMEDIATE")  # so that it does not freeze within a commit
            one.server.process.send_signal(signal.SIGSTOP)
            os.waitpid(one.server.process.pid, os.WUNTRACED)
        assert other.openai.responses.cancel(cancelled).status == "cancelled"
        assert not takeovers(other.server)
        one.server.process.send_signal(signal.SIGCONT)
        one.server.process.terminate()
        with pytest.raises(openai.APIError, match="use starting_after"):
            for event in events:
                seen.append(event.to_dict())
        assert one.server.process.wait(60) == 0
        name = seen[0]["response"]["id"]
        rest = read(other.openai.responses.retrieve(name, stream=True, starting_after=len(seen) - 1))
        assert text_of(seen + rest) == "x" * 40
        assert other.openai.responses.retrieve(cancelled).status == "cancelled"


@pytest.mark.slow
def test_calls_are_answered_while_the_kernel_refuses_every_write(tiny, tmp_path):
    with run_server(tiny, "--state-dir", tmp_path) as server, clients(server) as (client, _):
        first = client.responses.create(**ASK)
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        assert client.responses.create(**ASK, previous_response_id=first.id).store is False
        assert read(client.responses.create(**ASK, stream=True))[-1]["response"]["store"] is False
        with pytest.raises(openai.APIStatusError, match="disk may be full") as refusal:
            client.responses.create(**ASK, background=True)
        assert refusal.value.status_code == 507
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert client.responses.create(**ASK).store and client.responses.retrieve(first.id) == first


@pytest.mark.slow
async def test_kills_at_random_moments_lose_nothing_that_was_acknowledged(tiny):
    ledger = await durability.run(str(tiny), kills=3, seed=0)
    assert ledger.faults == [] and ledger.background
