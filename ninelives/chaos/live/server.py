"""A server that the harness starts, watches and ends. It signals no process but that server's children."""

import asyncio
import json
import resource
import signal
import subprocess
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import aiohttp
import msgspec
import psutil
from prometheus_client.parser import text_string_to_metric_families

from ninelives.actors.child import child_environment, module_command
from ninelives.chaos.live.catalogue import Json
from ninelives.chaos.live.client import Reply, ask, open_session
from ninelives.errors import NinelivesError
from ninelives.observe.status import Status

START_TIMEOUT_S = 3600.0  # the model may have to be downloaded
GET_TIMEOUT_S = 30.0
EXIT_TIMEOUT_S = 10.0
POLL_S = 0.05
# The harness has keys of its own or none, and reads the log.
NOT_INHERITED = ("VLLM_API_KEY", "NINELIVES_NAMED_API_KEY", "VLLM_LOGGING_CONFIG_PATH")

T = TypeVar("T")


class ServerLost(NinelivesError):
    """The server exited, stopped answering, or did not reach a state in time."""


async def until(complaint: str, find: Callable[[], Awaitable[T | None]], timeout_s: float) -> T:
    """Ask until something true is found, since another process has the state. Raises ServerLost."""
    due = asyncio.get_running_loop().time() + timeout_s
    while not (found := await find()):
        if asyncio.get_running_loop().time() > due:
            raise ServerLost(f"{complaint} within {timeout_s:.0f} s.")
        await asyncio.sleep(POLL_S)
    return found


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

    async def ask(self, method: str, path: str, key: str = "", body: Json | bytes | None = None) -> Reply:
        return await ask(self.session, method, path, key, body)

    async def counters(self, series: Mapping[str, str]) -> Counter[str]:
        """Each is summed over the labels that it leaves open."""
        lines, counts = (await self.get("/metrics"))[1].decode().splitlines(keepends=True), Counter[str]()
        for name, start in series.items():
            families = text_string_to_metric_families("".join(one for one in lines if one.startswith(start)))
            counts[name] = round(sum(sample.value for family in families for sample in family.samples))
        return counts

    async def counter(self, name: str) -> int:
        return (await self.counters({name: name}))[name]

    async def wait_for(self, what: str, condition: Callable[[Status], object], timeout_s: float) -> Status:
        async def find() -> Status | None:
            return status if condition(status := await self.status()) else None

        return await until(f"The server did not {what}", find, timeout_s)

    async def exit_status(self, timeout_s: float) -> int:
        async def has_exited() -> bool:
            return self._process.poll() is not None

        await until("The server did not exit", has_exited, timeout_s)
        return self._process.returncode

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
    words: Sequence[str],
    key: str = "",
    max_files: int | None = None,
    port: int = 0,
    log_path: Path | None = None,
) -> AsyncIterator[Server]:
    """Run `python -m WORDS` on a loopback port, by default a free one, until the block ends."""
    with _spawn([*words, "--host", "127.0.0.1", "--port", str(port)], max_files, log_path) as (process, log):

        async def find_url() -> str | None:
            _check_alive(process, log)
            return _logged_url(log)

        async def is_ready() -> bool:
            return (await server.get("/ready"))[0] == 200

        url = await until("The server did not listen", find_url, START_TIMEOUT_S)
        async with open_session(url, key) as session:
            server = Server(process, log, url, session)
            await until("The server did not start", is_ready, START_TIMEOUT_S)
            yield server


@contextmanager
def _spawn(
    words: Sequence[str], max_files: int | None, log_path: Path | None
) -> Iterator[tuple[subprocess.Popen[bytes], Path]]:
    environment = {k: v for k, v in child_environment().items() if k not in NOT_INHERITED}
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (max_files, max_files)) if max_files else None
    with (
        tempfile.TemporaryDirectory(prefix="ninelives-chaos-") as state,
        (log_path or Path(state, "log")).open("wb") as log,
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
