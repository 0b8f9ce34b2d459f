"""Incident A's command line, on all its 16 ranks. Only the model is smaller."""

import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.gpu.worker.driving import random_tokens
from tests.http.clients import connect, metrics
from tests.incidents import lines
from tests.incidents.tiny_models import complete_and_check, write_hybrid
from tests.support.servers import run_server


class Collector(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.traces.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()

    def log_message(self, *words):
        pass


@pytest.fixture
def collector():
    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        server.traces = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
async def test_sixteen_ranks_draft_and_reuse_prefixes_and_match_transformers(tmp_path, collector):
    model, prompt = write_hybrid(tmp_path), random_tokens(70)
    endpoint = f"http://127.0.0.1:{collector.server_port}/v1/traces"
    line = lines.with_value(lines.A, "--otlp-traces-endpoint", endpoint)
    env = os.environ | {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}
    with run_server(model, *line, env=env, wait=False) as server:
        server.wait_for(lambda: server.get("/ready")[0] == 200, timeout_s=900)  # each rank imports torch
        assert [worker["rank"] for worker in server.status()["workers"]] == list(range(16))
        async with connect(server) as client:
            for cached in (0, 64):
                reply = await complete_and_check(client, model, prompt, 8)
                assert reply["model"] == "auto"
                assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
        assert metrics(server)["vllm:spec_decode_num_draft_tokens_total"] > 0
        server.wait_for(lambda: collector.traces)
