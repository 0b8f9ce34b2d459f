import pytest

from tests.http.stage import Stage


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    """A real server with a scripted worker. A silent stream gets a heartbeat every 50 ms."""
    stage = Stage(tmp_path_factory.mktemp("stage"))
    stage.say("")
    with stage.serve("--sse-keep-alive-interval", 0.05, "--enable-request-id-headers", calm=False):
        yield stage
        status = stage.server.status()
        assert (status["worker_restarts"], status["core_restarts"]) == (0, 0)
        assert "handler raised" not in stage.server.log()
