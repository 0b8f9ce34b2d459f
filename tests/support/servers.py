"""Runs real server processes on loopback."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.engines import check_calm, is_at_rest

SERVE = ("ninelives", "serve")
CALM = ("--no-warm-spare", "--step-timeout", "300")  # some tests freeze its worker, to keep calls waiting


class Server:
    def __init__(self, process, log_path):
        self.process = process
        self._log_path = log_path
        self.url = None

    def log(self):
        return self._log_path.read_text()

    def events(self):
        lines = self.log().splitlines(keepends=True)
        return [json.loads(line) for line in lines if line.startswith("{") and line.endswith("\n")]

    def get(self, path, headers=None):
        """Return the status and the body."""
        request = urllib.request.Request(self.url + path, headers=headers or {})
        try:
            with urllib.request.urlopen(request, timeout=30) as reply:
                return reply.status, reply.read()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read()

    def status(self, headers=None):
        return json.loads(self.get("/engine", headers)[1])

    def wait_for(self, condition, timeout_s=180):
        due = time.monotonic() + timeout_s
        while not (value := condition()):
            assert self.process.poll() is None, self.log()
            assert time.monotonic() < due, self.log()
            time.sleep(0.02)
        return value


def free_ports(count):
    """For programs that cannot take any port and say which."""
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


@contextmanager
def run_server(model, *flags, calm=True, wait=True, command=SERVE, env=None):
    """Serve on a free port. A calm server must end whole, having recovered nothing."""
    flags = [str(flag) for flag in flags]
    key = {"x-api-key": flags[flags.index("--api-key") + 1]} if "--api-key" in flags else {}
    words = [*command, str(model), "--port", "0", *(CALM if calm else ()), *flags]
    with tempfile.NamedTemporaryFile() as log, tempfile.TemporaryDirectory() as state:
        env = (os.environ if env is None else env) | {"XDG_STATE_HOME": state}
        process = subprocess.Popen(
            [sys.executable, "-m", *words], stdout=log, stderr=log, env=env, start_new_session=True
        )
        server = Server(process, Path(log.name))
        try:
            server.url = server.wait_for(
                lambda: next((e["url"] for e in server.events() if "url" in e), None)
            )
            if wait:
                server.wait_for(lambda: server.get("/ready")[0] == 200)
            yield server
            if calm and process.poll() is None:
                server.wait_for(lambda: is_at_rest(server.status(key)), timeout_s=60)
                check_calm(server.status(key))
        finally:
            process.kill()
            process.wait()
