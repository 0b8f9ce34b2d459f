"""A server that the harness starts, watches and ends. It signals no process but that server's children."""

import asyncio
import json
import resource
import signal
import subprocess
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path

import aiohttp
import msgspec
import psutil
from prometheus_client.parser import text_string_to_metric_families

from ninelives.actors.child import child_environment, module_command
from ninelives.chaos.live.client import open_session
from ninelives.errors import NinelivesError
from ninelives.observe.status import Status

START_TIMEOUT_S = 3600.0  # the model may have to be downloaded
GET_TIMEOUT_S = 30.0
EXIT_TIMEOUT_S = 10.0
POLL_S = 0.05
# The harness has keys of its own or none, and reads the log.
NOT_INHERITED = ("VLLM_API_KEY", "NINELIVES_NAMED_API_KEY", "VLLM_LOGGING_CONFIG_PATH")


class ServerLost(NinelivesError):
    """The server exited, stopped answering, or did not reach a state in time."""


class Server:
    def __init__(
        self, process: subprocess.Popen[bytes], log_path: Path, url: str, session: aiohttp.ClientSession
    ) -> None:
        self.url = url
        self.session = session
        self.host = psutil.Process(process.pid)
        self._process = process
        self._log_path = log_path

    async def get(self, path: str) -> tuple[int, bytes]:
        try:
            async with asyncio.timeout(GET_TIMEOUT_S), self.session.get(path) as response:
                return response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            await asyncio.sleep(1)  # a server that is on its way out says why first
            _check_alive(self._process, self._log_path)
            raise ServerLost(f"The server did not answer {path}: {type(error).__name__}.") from None

    async def status(self) -> Status:
        code, body = await self.get("/engine")
        if code != 200:
            raise ServerLost(f"The server answered /engine with {code}.")
        return msgspec.json.decode(body, type=Status)

    async def counter(self, name: str) -> int:
        """Summed over its labels."""
        _, body = await self.get("/metrics")
        lines = "".join(line for line in body.decode().splitlines(keepends=True) if line.startswith(name))
        return round(sum(s.value for family in text_string_to_metric_families(lines) for s in family.samples))

    async def wait_for(self, what: str, condition: Callable[[Status], object], timeout_s: float) -> Status:
        due = asyncio.get_running_loop().time() + timeout_s
        while not condition(status := await self.status()):
            if asyncio.get_running_loop().time() > due:
                raise ServerLost(f"The server did not {what} within {timeout_s:.0f} s.")
            await asyncio.sleep(POLL_S)
        return status

    async def exit_status(self, timeout_s: float) -> int:
        due = asyncio.get_running_loop().time() + timeout_s
        while (status := self._process.poll()) is None:
            if asyncio.get_running_loop().time() > due:
                raise ServerLost(f"The server did not exit within {timeout_s:.0f} s.")
            await asyncio.sleep(POLL_S)
        return status

    def child(self, pid: int) -> psutil.Process | None:
        """The process, if it lives and is the server's own. psutil guards it against a reuse of the id."""
        with suppress(psutil.NoSuchProcess):
            if (process := psutil.Process(pid)).ppid() == self.host.pid:
                return process
        return None

    def signal(self, pid: int, number: signal.Signals) -> bool:
        """Return whether the signal was sent."""
        with suppress(psutil.NoSuchProcess):
            if process := self.child(pid):
                process.send_signal(number)
                return True
        return False


@asynccontextmanager
async def start_server(
    words: Sequence[str], key: str = "", max_files: int | None = None, port: int = 0
) -> AsyncIterator[Server]:
    """Run `python -m WORDS` on a loopback port, by default a free one, until the block ends."""
    with _spawn([*words, "--host", "127.0.0.1", "--port", str(port)], max_files) as (process, log_path):
        due = asyncio.get_running_loop().time() + START_TIMEOUT_S

        async def pause() -> None:
            _check_alive(process, log_path)
            if asyncio.get_running_loop().time() > due:
                raise ServerLost(f"The server did not start within {START_TIMEOUT_S:.0f} s.")
            await asyncio.sleep(POLL_S)

        while not (url := _logged_url(log_path)):
            await pause()
        async with open_session(url, key) as session:
            server = Server(process, log_path, url, session)
            while (await server.get("/ready"))[0] != 200:
                await pause()
            yield server


@contextmanager
def _spawn(words: Sequence[str], max_files: int | None) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    environment = {k: v for k, v in child_environment().items() if k not in NOT_INHERITED}
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (max_files, max_files)) if max_files else None
    with (
        tempfile.NamedTemporaryFile(prefix="ninelives-chaos-") as log,
        tempfile.TemporaryDirectory(prefix="ninelives-chaos-") as state,
    ):
        environment["XDG_STATE_HOME"] = state  # what it stores must not land among the user's own responses
        process = subprocess.Popen(
            module_command(*words),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            preexec_fn=limit,
            start_new_session=True,  # Ctrl-C is for the harness to handle
        )
        try:
            yield process, Path(log.name)
        finally:
            _end(process)


def _end(process: subprocess.Popen[bytes]) -> None:
    """It does not await, so a second Ctrl-C cannot cancel it half way."""
    children = []
    if process.poll() is None:
        process.send_signal(signal.SIGSTOP)  # or it would replace the workers as they go
        children = psutil.Process(process.pid).children(recursive=True)
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    process.kill()
    process.wait(EXIT_TIMEOUT_S)
    psutil.wait_procs(children, timeout=1)


def _logged_url(log_path: Path) -> str | None:
    for line in log_path.read_text(errors="replace").splitlines():
        with suppress(ValueError, KeyError, TypeError):
            return str(json.loads(line)["url"])
    return None


def _check_alive(process: subprocess.Popen[bytes], log_path: Path) -> None:
    if process.poll() is not None:
        last_line = log_path.read_text(errors="replace").strip().rpartition("\n")[2]
        reason = last_line.removeprefix("ninelives: ")
        raise ServerLost(f"The server exited with status {process.returncode}: {reason:.500}")
