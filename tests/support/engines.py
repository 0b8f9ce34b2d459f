"""Opens engines for tests. Recovery must not hide bugs, so a calm test fails if anything was recovered."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext

import msgspec

import ninelives
from tests.support.checking import checking_here

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECOVERY_COUNTS = ("worker_restarts", "core_restarts", "requests_resumed", "requests_quarantined")


def check_calm(status):
    """`status` is `Engine.status()` as builtins, or the JSON of `/engine`."""
    assert {name: status[name] for name in RECOVERY_COUNTS} == dict.fromkeys(RECOVERY_COUNTS, 0)
    assert status["incidents"] == []


def is_at_rest(status):
    pools, requests = (status["pool"], status["window_pool"]), status["requests"]
    is_whole = (
        all(one["free"] + one["cached"] == one["total"] for one in pools) and not status["slots"]["held"]
    )
    return is_whole and not (requests["preparing"] or requests["queued"] or requests["running"])


async def until(condition, timeout_s=60):
    async with asyncio.timeout(timeout_s):
        while not condition():
            await asyncio.sleep(0.005)


@asynccontextmanager
async def open_engine(model, *, calm=True, isolated_check=False, **flags):
    """`Engine.open`. The pool must end whole and, if `calm`, nothing may have been recovered."""
    defaults = {"warm_spare": False, "step_timeout": 300} if calm else {}
    async with AsyncExitStack() as stack:
        with nullcontext() if isolated_check else checking_here():
            engine = await stack.enter_async_context(ninelives.Engine.open(model, **(defaults | flags)))
        yield engine
        if engine.status().state != "failed":
            await until(lambda: is_at_rest(msgspec.to_builtins(engine.status())))
        if calm:
            check_calm(msgspec.to_builtins(engine.status()))
