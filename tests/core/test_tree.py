"""The root supervisor, on the simulator's machine and clock."""

import asyncio
import math

import pytest

from ninelives import EngineFailed, InvalidRequest
from ninelives.core.router import Router
from ninelives.messages.requests import Withdraw
from tests.core.test_router import LONG, replicas, simulated


@simulated
async def test_every_request_is_recorded_when_a_supervisor_fails(monkeypatch):
    handle, ended = Router.handle, []

    def fail_at_a_withdrawal(router, message):
        if isinstance(message, Withdraw):
            raise KeyError
        return handle(router, message)

    monkeypatch.setattr(Router, "handle", fail_at_a_withdrawal)
    async with replicas(1) as (engine, _):
        engine._tree.recorder.trace = ended.extend
        long = asyncio.create_task(engine.generate([5], **LONG))
        await engine.generate([6], max_tokens=2, ignore_eos=True)
        with pytest.raises(EngineFailed, match="A supervisor failed: KeyError"):
            await long
    assert [one.reason for one in ended] == ["length", "error"]


@pytest.mark.parametrize("timeout_s", [0, 86401, math.inf, math.nan])
@simulated
async def test_scaling_needs_a_deadline(timeout_s):
    async with replicas() as (engine, _):
        with pytest.raises(InvalidRequest, match="drain_timeout"):
            await engine.scale(1, drain_timeout=timeout_s)
