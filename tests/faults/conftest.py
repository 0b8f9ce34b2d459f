import pytest

from tests.faults.harness import HARNESS
from tests.support.engines import is_at_rest
from tests.support.servers import run_server


@pytest.fixture(scope="module")
def shared_server(tiny):
    flags = ("--pace", 0.01, "--step-timeout", 3, "--sse-keep-alive-interval", 0.1)
    with run_server(tiny, *flags, calm=False, command=HARNESS) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """Has the harness's worker, paced so that streams stay in flight. Each test leaves its pool whole."""
    yield shared_server
    shared_server.wait_for(lambda: is_at_rest(shared_server.status()), timeout_s=60)
