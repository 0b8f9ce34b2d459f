"""Replicas come and go under open streams."""

import asyncio
import shutil
from unittest.mock import Mock

import aiohttp
import psutil
import pytest

from ninelives import RequestFailed
from ninelives.core import replicas
from ninelives.gpu.process import Processes
from tests.faults.harness import Streams, eight_calls, harness_engine, kill, serving
from tests.support.engines import until
from tests.support.tiny import write_tiny

CALLS = eight_calls(max_tokens=300)
ADMIN = {"Authorization": "Bearer operator"}


async def post(url, path, body=None, headers=ADMIN):
    async with (
        aiohttp.ClientSession() as session,
        session.post(url + path, json=body, headers=headers) as reply,
    ):
        return reply.status, await reply.json()


async def scale(url, count):
    return await post(url, "/scale_elastic_ep", {"new_data_parallel_size": count, "drain_timeout": 30})


async def is_scaling(url):
    return (await post(url, "/is_scaling_elastic_ep"))[1]["is_scaling_elastic_ep"]


@pytest.mark.slow
async def test_streams_go_on_while_replicas_are_added_and_removed(tmp_path):
    async with (
        harness_engine(folder := write_tiny(tmp_path / "model"), 0.005, warm_spare=False) as engine,
        serving(engine, admin_key="operator") as (url, _),
    ):
        calm = await Streams(url, CALLS).answers()
        shutil.rmtree(folder)  # a new replica on the same CPU maps the weights that are there
        streams, growing = await Streams(url, CALLS).grow(), asyncio.create_task(scale(url, 3))
        await until(lambda: engine.status().is_scaling)
        assert await is_scaling(url) and (await scale(url, 2))[0] == 503
        assert await growing == (200, {"message": "Scaled to 3 data parallel engines"})
        assert not await is_scaling(url) and await streams.answers() == calm

        streams = await Streams(url, [call._replace(replica=2) for call in CALLS]).grow()
        leaving = [worker.pid for worker in engine.status().workers[1:]]
        assert [replica.running for replica in engine.status().replicas] == [0, 0, 9]
        assert (await scale(url, 1))[0] == 200
        assert await streams.answers() == calm
        assert (len(engine.status().replicas), engine.status().incidents) == (1, [])
        await until(lambda: not any(map(psutil.pid_exists, leaving)))


async def test_a_change_that_cannot_be_made_changes_nothing(tiny, monkeypatch):
    async with (
        harness_engine(tiny, warm_spare=False) as engine,
        serving(engine, admin_key="operator") as (url, _),
    ):
        assert (await post(url, "/scale_elastic_ep", {"new_data_parallel_size": 2}, {}))[0] == 403
        for count in (None, 0, "two", 1.5, 10**6):
            status, reply = await scale(url, count)
            assert (status, reply["error"]["param"]) == (400, "new_data_parallel_size")
        monkeypatch.setattr(engine._tree._launcher, "_arguments", ("no_such_module",))
        with pytest.raises(RequestFailed, match=r"No replica was added. The worker did not start"):
            await engine.scale(2)
        assert (len(engine.status().replicas), engine.status().is_scaling) == (1, False)
        assert (await engine.generate("Hi", max_tokens=2, ignore_eos=True)).usage.completion_tokens == 2


async def test_a_replica_that_gave_up_is_tried_again_ever_less_often(tiny, monkeypatch):
    monkeypatch.setattr(replicas, "FIRST_RETRY_S", 0.05)
    async with harness_engine(tiny, data_parallel_size=2, warm_spare=False) as engine:
        with monkeypatch.context() as broken:
            broken.setattr(Processes, "launch", Mock(side_effect=OSError("no device")))
            kill(engine.status().workers[1].pid)
            await until(
                lambda: [one.cause for one in engine.status().incidents].count("replica gave up") >= 4
            )
            assert engine._tree.replicas._retry_s[1] >= 0.8
            assert [one.state for one in engine.status().replicas] == ["serving", "failed"]
        await until(lambda: engine.status().replicas[1].state == "serving")
        await engine.generate("Hi", max_tokens=2, data_parallel_rank=1, ignore_eos=True)
        assert engine.status().replicas[1].tokens.output == 2
