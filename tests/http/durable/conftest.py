import pytest_asyncio

from tests.http.durable.sites import gated_engine
from tests.support.engines import until


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_engine(tmp_path_factory):
    async with gated_engine(tmp_path_factory.mktemp("gated")) as engine:
        yield engine


@pytest_asyncio.fixture(loop_scope="module")
async def engine(shared_engine, caplog):
    await shared_engine.generate("Hi", max_tokens=1)  # a step with no gate sets the gate's count to zero
    yield shared_engine
    await until(lambda: not shared_engine.memory_budget.used_bytes)
    assert " raised" not in "".join(record.getMessage() for record in caplog.get_records("call"))
