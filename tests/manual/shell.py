"""The reader's shell: a real bash in a scratch folder, with the package installed."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.manual.pages import ROOT
from tests.support.servers import Server

TIMEOUT_S = 600
_NOT_THE_READERS = ("MAKEFLAGS", "MFLAGS", "ARGS", "MODEL", "VLLM_API_KEY", "KUBERNETES_SERVICE_HOST")


class Shell:
    def __init__(self, folder, models):
        self.folder = folder
        self.variables = {name: value for name, value in os.environ.items() if name not in _NOT_THE_READERS}
        self.variables |= {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(ROOT),
            "PIP_NO_INDEX": "1",
        }
        for name in ("Makefile", "pyproject.toml", "constraints.txt", "benchmarks", "deploy", "tests"):
            (folder / name).symlink_to(ROOT / name)
        for model in models:
            (folder / model.name).symlink_to(model)
        # `make` finds its environment made already, and it is the one that runs these tests.
        (folder / ".venv").mkdir()
        for name in ("bin", "lib", "pyvenv.cfg"):
            (folder / ".venv" / name).symlink_to(Path(sys.prefix, name))
        for stamp in (".serve", ".dev"):
            (folder / ".venv" / stamp).touch()

    def run(self, script, status=0):
        """Return what it printed. Every command must succeed, also inside a pipe."""
        with self.start(script) as (process, log):
            ended = process.wait(TIMEOUT_S)
        printed = log.read_text(errors="replace")
        assert ended == status, printed
        return printed

    @contextmanager
    def serve(self, command):
        with self.start(command) as (process, log):
            server = Server(process, log)
            server.url = server.wait_for(
                lambda: next((event["url"] for event in server.events() if "url" in event), None)
            )
            server.wait_for(lambda: server.get("/ready")[0] == 200, TIMEOUT_S)
            yield server

    @contextmanager
    def start(self, script):
        hosts = re.findall(r"(?:://|--host[ =])([^\s:/]+)", script)
        assert set(hosts) <= {"127.0.0.1"}, "give the example a stand-in on loopback"
        log = self.folder / f"{len(list(self.folder.glob('*.log')))}.log"
        with log.open("ab") as output:
            process = subprocess.Popen(
                ["bash", "-e", "-o", "pipefail", "-c", script],
                cwd=self.folder,
                env=self.variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            yield process, log
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
