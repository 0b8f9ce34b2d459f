"""Clients that are valid but costly: each tries to fill the host's memory, its sockets or its time."""

import asyncio
import gzip
import json
import socket
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from ninelives.chaos.live.catalogue import CHAT, COMPLETIONS, RESPONSES, Json
from ninelives.chaos.live.record import MIB

ROUND_PAUSE_S = 1.0
CONNECT_PAUSE_S = 0.001  # the probes and the bystander share this event loop
STORED_ID = b"resp_" + b"0" * 32  # in a call, it stands for the response that its case stored first

_HELLO = [{"role": "user", "content": "Hello"}]


class Send(NamedTuple):
    """The same bytes on each of several connections."""

    data: bytes
    connections: int = 1
    reads: bool = True  # if not, it takes the status and then holds the connection open


class Case(NamedTuple):
    name: str
    sends: list[Send]
    stores: bytes = b""  # a call that is made first


def raw_call(path: str, key: str, body: Json | bytes | None = None, *headers: str) -> bytes:
    """A GET if there is no body."""
    data = json.dumps(body, ensure_ascii=False).encode() if isinstance(body, dict) else body or b""
    lines = [f"{'GET' if body is None else 'POST'} {path} HTTP/1.1", "Host: localhost", f"x-api-key: {key}"]
    lines += ["Content-Type: application/json", f"Content-Length: {len(data)}", *headers]
    return "\r\n".join([*lines, "", ""]).encode() + data


def memory_cases(key: str, scale: float = 1.0) -> list[Case]:
    """At a `scale` of 1 they suit a budget of 256 MiB."""

    def post(path: str, body: Json | bytes, connections: int = 1, *headers: str, reads: bool = True) -> Send:
        return Send(raw_call(path, key, body, "Connection: close", *headers), connections, reads)

    def text(size_mib: float, unit: str = "x") -> str:
        return unit * int(size_mib * scale * MIB / len(unit.encode()))

    def few(count: int) -> int:
        return max(2, int(count * scale))

    rendered = {"prompt": ["a"] * 1024, "max_tokens": 1}
    answer = {"input": "Hi", "max_output_tokens": 1}
    padded = answer | {"tools": [{"type": "web_search", "note": text(15)}]}
    turns = [{"role": "user", "content": text(15)}, {"role": "assistant", "content": "Yes"}, *_HELLO]
    history = answer | {"input": turns, "truncation": "auto"}
    following = answer | {"previous_response_id": STORED_ID.decode(), "truncation": "auto"}
    scored = {"prompt": "Hi", "n": few(128), "logprobs": 20, "max_tokens": 400, "ignore_eos": True}
    call = {
        "function": {"name": "f", "arguments": json.dumps(dict.fromkeys(map(str, range(few(48_000))), 0))}
    }
    arguments = {"messages": [*_HELLO, {"role": "assistant", "tool_calls": [call] * 20}, *_HELLO]}
    cut = {"max_tokens": 1, "truncate_prompt_tokens": 8}
    echoed = cut | {"messages": [{"role": "assistant", "content": text(0.5)}], "echo": True, "n": few(128)}
    unfinished = b"POST /v1/completions HTTP/1.1\r\n" + b"".join(
        b"x-%d: %s\r\n" % (number, b"x" * 8000) for number in range(120)
    )
    stalled = raw_call(COMPLETIONS, key, {"prompt": text(30)})[:-1]
    zipped = gzip.compress(json.dumps({"prompt": text(30)}).encode(), 1)
    return [
        Case(
            "options repeated by render",
            [
                post(f"{COMPLETIONS}/render", rendered | {"structured_outputs": {text(3): None}}),
                post(f"{COMPLETIONS}/render", rendered | {"stop": ["x" * 1024] * 256}),
                post(
                    f"{COMPLETIONS}/render",
                    rendered | {"allowed_token_ids": [5] * few(10_000)},
                    8,
                    reads=False,
                ),
            ],
        ),
        Case("long prompts that are cut", [post(COMPLETIONS, cut | {"prompt": text(10, "-")}, 4)]),
        Case(
            "unread copies of a stored response",
            [Send(raw_call(f"{RESPONSES}/{STORED_ID.decode()}", key), 60, reads=False)],
            post(RESPONSES, padded).data,
        ),
        Case(
            "follow-ups to a long history", [post(RESPONSES, following, 150)], post(RESPONSES, history).data
        ),
        Case("unread logprobs", [post(COMPLETIONS, scored, 10, reads=False)]),
        Case("unfinished headers", [Send(unfinished, few(500), reads=False)]),
        Case(
            "background streams with large tools",
            [post(RESPONSES, padded | {"background": True, "stream": True}, 7, reads=False)],
        ),
        Case("pipelined calls", [Send(raw_call("/docs", key) * 200, few(100), reads=False)]),
        Case("tool arguments", [post(CHAT, arguments, 2), post(CHAT, arguments | cut, 2)]),
        Case("stalled uploads", [Send(stalled, 12, reads=False)]),
        Case("compressed bodies", [post(COMPLETIONS, zipped, 12, "Content-Encoding: gzip")]),
        Case("wide characters", [post(CHAT, {"messages": [{"role": "user", "content": text(8) + "🐈"}]}, 8)]),
        Case("unread tokens", [post("/tokenize", {"prompt": text(1, "a1")}, 12, reads=False)]),
        Case("unread echoes", [post(CHAT, echoed, 6, reads=False)]),
    ]


def worker_cases(key: str) -> list[Case]:
    """These take the worker's seats, time and memory."""

    def case(name: str, connections: int, **fields: object) -> Case:
        body = {"prompt": "Hi", "n": 128, "max_tokens": 400} | fields
        return Case(name, [Send(raw_call(COMPLETIONS, key, body, "Connection: close"), connections)])

    return [
        case("every seat and a full queue", 40, prompt=["Hi", "Ho"], ignore_eos=True),
        case("an ambiguous grammar", 1, structured_outputs={"grammar": "start: s\ns: s s | /[a-z ]/"}),
        case("a regex of many states", 1, structured_outputs={"regex": "(?s).*e.{1000}"}),
    ]


def costly_cases(key: str, budget_mib: int) -> list[Case]:
    return memory_cases(key, budget_mib / 256) + worker_cases(key)


async def run_for(duration_s: float, load: Awaitable[object]) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(load, duration_s)


class HostileClient:
    """It speaks to one loopback port, on bare sockets, so that what it leaves unread stays so."""

    def __init__(self, port: int) -> None:
        self.endings = Counter[str]()  # a status, or "closed" for a connection that got none
        self._port = port

    async def run(self, case: Case, goes_on: Callable[[], bool] = lambda: True) -> None:
        """Repeat each call that is read. Connections that are not read stay open until this is cancelled."""
        stored_id = await self._store(case.stores) if case.stores else STORED_ID

        async def repeat(data: bytes, reads: bool) -> None:
            await self.exchange(data, reads=reads)
            while goes_on():
                await asyncio.sleep(ROUND_PAUSE_S)
                await self.exchange(data, reads=reads)

        async with asyncio.TaskGroup() as group:
            for send in case.sends:
                data = send.data.replace(STORED_ID, stored_id) if case.stores else send.data
                for _ in range(send.connections):
                    group.create_task(repeat(data, send.reads))
                    await asyncio.sleep(CONNECT_PAUSE_S)

    async def exchange(self, data: bytes, *, reads: bool = True) -> bytes:
        """Return the start of the reply."""
        loop, start = asyncio.get_running_loop(), b""
        with socket.socket() as connection:
            connection.setblocking(False)
            if not reads:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 12)
            with suppress(ConnectionError):
                await loop.sock_connect(connection, ("127.0.0.1", self._port))
                await loop.sock_sendall(connection, data)
                start = await loop.sock_recv(connection, 1 << 12)
            self.endings[start[9:12].decode() or "closed"] += 1
            if not reads:
                await asyncio.Event().wait()
            with suppress(ConnectionError):
                while more := await loop.sock_recv(connection, 1 << 16):
                    start += more[: max(0, (1 << 12) - len(start))]
                    await asyncio.sleep(0)
        return start

    async def _store(self, data: bytes) -> bytes:
        """Beside other cases, the call may have to wait for room."""
        while True:
            if (reply := await self.exchange(data))[9:12] == b"200":
                return reply[reply.index(b"resp_") :][: len(STORED_ID)]
            await asyncio.sleep(ROUND_PAUSE_S)
