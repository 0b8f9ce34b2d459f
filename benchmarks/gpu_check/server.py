"""A real `ninelives serve` with made-up weights, which several checks of a stage use in turn."""

import asyncio
import json
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.gpu_check import models
from benchmarks.gpu_check.options import Figures, Options, Skipped, require
from ninelives.actors.child import child_environment, die_with, module_command
from ninelives.bench.run import Benchmark
from ninelives.bench.target import Settings, Target
from ninelives.bench.workloads import Workload
from ninelives.chaos.live.client import open_session
from ninelives.chaos.live.server import POLL_S, Server, ServerLost
from ninelives.config.declarations import flag

COMPILED = "was compiled while serving"
STANDBY_WAIT_S = 120.0
EXIT_WAIT_S = 30.0
_OWN_VARIABLES = ("VLLM_", "NINELIVES_NAMED_API_KEY")  # they could ask for a key, or silence the log


class Served:
    """It starts when a check first needs it. It ends with its stage's process, if not before."""

    def __init__(
        self, label: str, model: str, options: Options, variables: Mapping[str, str] = {}, **flags: Any
    ) -> None:
        self.model, self.options = model, options
        self.log_path = Path(options.folder, f"{label}.server.log")
        self.settings = Settings(seed=0, vocab_size=models.config(model, options.is_tiny)["vocab_size"])
        self._flags = models.flags(options) | flags
        inherited = {k: v for k, v in child_environment().items() if not k.startswith(_OWN_VARIABLES)}
        self._environment = inherited | dict(variables)
        self._runner = asyncio.Runner()
        self._process: subprocess.Popen[bytes] | None = None
        self._is_ready = False
        self.server: Server  # once it has started

    @property
    def target(self) -> Target:
        return Target(self.model, f"{self.server.url}/v1", self.model)

    def start(self) -> Figures:
        began = time.monotonic()
        models.worker_spec(self.model, self.options)  # which skips a model that is too large
        models.write_tokenizer(self.model, self.options)
        with self.log_path.open("wb") as log:
            self._process = subprocess.Popen(
                self._command("serve", host="127.0.0.1", port=0, state_dir="none", shutdown_timeout=0),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment,
                preexec_fn=partial(die_with, os.getpid()),
            )
        try:
            self._runner.run(self._await_ready(self._process))
        except BaseException:
            self._runner.close()
            raise
        self._is_ready, start_s = True, round(time.monotonic() - began, 1)
        if self._flags.get("warm_spare", True):  # its loading would slow what is timed
            with suppress(ServerLost):  # only the checks that kill a worker fail for that
                self._runner.run(self.await_standby())
        return {"model": self.model, "start_s": start_s}

    def run(self, work: Callable[..., Coroutine[Any, Any, Any]], *arguments: object) -> Any:
        self._require_started()
        return self._runner.run(work(*arguments))

    def stop(self) -> None:
        """Let go of the GPU, and fail if a kernel was compiled after the start."""
        self._require_started()
        self._runner.run(self.server.session.close())
        self._runner.close()
        self._process.terminate()
        try:
            self._process.wait(EXIT_WAIT_S)
        finally:
            self._process.kill()
        require_no_compiling(self.log_path)

    def plan(self) -> dict[str, Any]:
        command = [*self._command("plan"), "--json"]
        done = subprocess.run(command, env=self._environment, capture_output=True, text=True, check=False)
        require(done.returncode == 0, done.stderr)
        return json.loads(done.stdout)

    def speed(self, workload: Workload, rounds: int) -> Figures:
        """As `ninelives bench` measures it."""
        return self.run(self._speed, workload, rounds)

    async def await_standby(self) -> int:
        """Return the id of the worker that it would replace."""
        status = await self.server.wait_for(
            "load a standby", lambda status: status.replicas[0].has_standby, STANDBY_WAIT_S
        )
        return status.workers[0].pid

    def kill_worker(self, pid: int) -> None:
        require(self.server.signal(pid, signal.SIGKILL), "the worker had ended by itself")

    async def require_kills(self, count: int) -> None:
        """The server has recovered from so many killed workers, and from nothing else."""
        incidents = (await self.server.status()).incidents
        causes = [(one.cause, one.detail) for one in incidents]
        require([cause for cause, _ in causes] == ["worker killed"] * count, f"the incidents were {causes}")

    def _require_started(self) -> None:
        if self._process is None:
            self.start()
        if not self._is_ready:
            raise Skipped("the server did not start")

    def _command(self, name: str, **own: object) -> list[str]:
        words = [
            f"{flag(key)}={value if isinstance(value, str) else json.dumps(value)}"
            for key, value in (self._flags | own | {"served_model_name": self.model}).items()
        ]
        return module_command("ninelives", name, str(models.write_config(self.model, self.options)), *words)

    async def _await_ready(self, process: subprocess.Popen[bytes]) -> None:
        """The stage's own time limit bounds the wait."""

        async def pause() -> None:
            last_line = self._log().strip().rpartition("\n")[2]
            require(process.poll() is None, f"the server exited with {process.returncode}: {last_line}")
            await asyncio.sleep(4 * POLL_S)

        while not (logged := re.search(r'"url": "(http://127\.0\.0\.1:\d+)"', self._log())):
            await pause()
        self.server = Server(process, self.log_path, logged[1], open_session(logged[1]))
        while (await self.server.get("/ready"))[0] != 200:
            await pause()

    def _log(self) -> str:
        return self.log_path.read_text(errors="replace")

    async def _speed(self, workload: Workload, rounds: int) -> Figures:
        settings = Settings(self.settings.seed, rounds, vocab_size=self.settings.vocab_size)
        benchmark = Benchmark([self.target], [workload], settings)
        await benchmark.warm_up()
        await benchmark.run()
        (score,) = benchmark.results().scores
        require(not score.failure, score.failure or "")
        await self.require_kills(0)
        times = {"ttft_ms": score.ttft_s, "itl_ms": score.inter_token_s}
        return (
            {"tokens_per_s": round(score.tokens_per_s, 1)}
            | {name: round(1e3 * one.p50, 2) for name, one in times.items() if one}
            | ({"warnings": score.warnings} if score.warnings else {})
        )


def logged_lines(log_path: Path, words: str) -> list[str]:
    return [line for line in log_path.read_text(errors="replace").splitlines() if words in line]


def require_no_compiling(log_path: Path) -> None:
    lines = logged_lines(log_path, COMPILED)
    require(not lines, f"{log_path.name} has {len(lines)} such lines: {' '.join(lines)}")
