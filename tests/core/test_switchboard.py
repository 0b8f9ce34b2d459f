"""Updates and pauses that the simulator's random runs do not reach, on its machine and its clock."""

import asyncio

import pytest

from ninelives import RequestFailed
from ninelives.actors import mailbox
from ninelives.chaos.sim.checkpoints import Checkpoint
from tests.core.test_router import LONG, replicas, simulated


@pytest.mark.parametrize("has_room_for_two", [True, False])
@simulated
async def test_an_update_gives_up_on_storage_that_hangs_after_the_load(has_room_for_two):
    async with replicas(1) as (engine, machine):
        engine._tree.switchboard.has_room_for_two = has_room_for_two
        machine.checkpoints.folders["new"] = Checkpoint(1)
        machine.checkpoints.confirm = lambda checked: asyncio.Event().wait()
        with pytest.raises(RequestFailed, match="not read within 30 s"):
            await asyncio.wait_for(engine.update_weights("new", load_timeout=30), 100)
        assert len((await engine.generate([1], **LONG)).token_ids) == 60


@simulated
async def test_a_pause_may_abort_more_requests_than_an_exchange_has_messages(monkeypatch):
    monkeypatch.setattr(mailbox, "MAX_EXCHANGE", 50)
    async with replicas(1) as (engine, _):
        async with engine.stream([1], n=40, **LONG), engine.stream([2], n=40, **LONG):
            await engine.pause("abort")
        await engine.resume()
        assert len((await engine.generate([1], **LONG)).token_ids) == 60
        assert engine.status().core_restarts == 0
