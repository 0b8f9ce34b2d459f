"""A core that makes no progress is rebuilt, however briefly anybody waits for it."""

from ninelives.blocks.pool import BlockPool
from tests.support.engines import open_engine, until


async def test_a_stall_is_found_although_its_only_client_has_left(tiny, monkeypatch):
    handle = BlockPool.handle
    monkeypatch.setattr(
        BlockPool, "handle", lambda pool, note: [] if pool._epoch == 1 else handle(pool, note)
    )
    async with open_engine(tiny, calm=False, warm_spare=False, step_timeout=3) as engine:
        async with engine.stream([1, 2, 3]):
            pass
        await until(lambda: engine.status().incidents)
        assert [incident.cause for incident in engine.status().incidents] == ["core stalled"]
        assert (await engine.generate([1, 2, 3], max_tokens=2, ignore_eos=True)).usage.completion_tokens == 2
        assert engine.status().worker_restarts == 0
