"""Makes one call over HTTP and folds its reply, streamed or plain, into one shape that can be compared."""

import asyncio
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import aiohttp

from ninelives.chaos.live.catalogue import MESSAGES, RESPONSES, Call, Json
from ninelives.chaos.live.protocols import as_chat_frame

CALL_TIMEOUT_S = 600.0
BACKGROUND_POLL_S = 0.25
_UNITS = {
    "tokens": "token",
    "reasoning": "character of reasoning",
    "text": "character",
    "logprobs": "logprob",
}


@dataclass
class Answer:
    """One choice. The arguments of a tool call count as text."""

    tokens: list[int] = field(default_factory=list)
    text: str = ""
    logprobs: list[object] = field(default_factory=list)
    ending: tuple[object, object] | None = None
    reasoning: str = ""

    @property
    def has_stopped_naturally(self) -> bool:
        """Neither `max_tokens` nor a stop string cut it short."""
        return self.ending is not None and self.ending[0] == "stop" and not isinstance(self.ending[1], str)

    def add(self, choice: Json) -> None:
        self.tokens += choice.get("token_ids") or []
        message = choice.get("delta") or choice.get("message") or {}
        self.text += choice.get("text") or message.get("content") or ""
        self.text += "".join(call["function"]["arguments"] for call in message.get("tool_calls", ()))
        self.reasoning += message.get("reasoning") or ""
        if scores := choice.get("logprobs"):
            self.logprobs += scores["content"] if "content" in scores else zip(*scores.values(), strict=True)
        if choice.get("finish_reason"):
            self.ending = (choice["finish_reason"], choice.get("stop_reason"))


@dataclass
class Reply:
    status: int = 0
    should_retry: str | None = None
    answers: dict[int, Answer] = field(default_factory=dict)
    error: Json | None = None  # as the server sent it, in a body or in a frame
    broken: str | None = None  # how the exchange fell short of the protocol
    keep_alives: int = 0
    is_abandoned: bool = False
    id: str = field(default="", compare=False)  # no two replies share one
    weight_version: str = ""
    cached_tokens: int = 0
    frames: int = 0  # that had a part of an answer
    events: int = 0  # of a response, which numbers them
    is_stored: bool = False
    state: str = ""  # a response's status

    @property
    def token_count(self) -> int:
        return sum(len(answer.tokens) for answer in self.answers.values())

    @property
    def has_ended(self) -> bool:
        return bool(self.failure) or any(answer.ending for answer in self.answers.values())

    @property
    def failure(self) -> str | None:
        if self.broken or not self.error:
            return self.broken
        return f"{self.error.get('code', self.status)} {self.error['message']}"

    def add(self, frame: Json) -> None:
        if "sequence_number" in frame:
            if frame["sequence_number"] != self.events:
                self.broken = f"event {frame['sequence_number']} came in place of event {self.events}"
            self.events += 1
        self.frames += "choices" in frame or "delta" in frame
        frame = as_chat_frame(frame)
        for name in ("id", "weight_version"):
            old, new = getattr(self, name), frame.get(name)
            if old and new and old != new:
                self.broken = f"its {name} changed from {old} to {new}"
            setattr(self, name, old or new or "")
        self.error = frame.get("error") or self.error
        self.is_stored = frame.get("store", self.is_stored)
        self.state = frame.get("status", self.state)
        details = (frame.get("usage") or {}).get("prompt_tokens_details") or {}
        self.cached_tokens = details.get("cached_tokens", self.cached_tokens)
        for choice in frame.get("choices", ()):
            self.answers.setdefault(choice["index"], Answer()).add(choice)

    @contextmanager
    def noting_breaks(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            self.broken = f"{type(error).__name__}: {error}"


def open_session(url: str, key: str = "") -> aiohttp.ClientSession:
    """A connection a call, so that a disconnect is real and a server at rest holds none."""
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=CALL_TIMEOUT_S)
    return aiohttp.ClientSession(
        url, connector=connector, timeout=timeout, headers=_key_header(key), read_bufsize=1 << 20
    )


def _key_header(key: str) -> dict[str, str]:
    return {"x-api-key": key} if key else {}


async def ask(
    session: aiohttp.ClientSession, method: str, path: str, key: str = "", body: Json | bytes | None = None
) -> Reply:
    """Any exchange that is not streamed."""
    reply, headers = Reply(), _key_header(key) | {"Content-Type": "application/json"}
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    with reply.noting_breaks():
        async with session.request(method, path, data=data, headers=headers) as response:
            reply.status = response.status
            if response.content_type == "application/json":
                reply.add(await response.json())
    return reply


async def send(
    session: aiohttp.ClientSession,
    call: Call,
    *,
    stream: bool,
    on_frame: Callable[[Reply], bool | None] = lambda reply: None,
    stall_s: float = 0.0,
) -> Reply:
    """`on_frame` sees a stream grow, and hangs up by returning True. For `stall_s`, nothing is read."""
    reply, has_chunks = Reply(), call.path not in (RESPONSES, MESSAGES)
    body = call.body | {"stream": stream} | ({"return_token_ids": True} if has_chunks else {})
    pin = {} if call.replica is None else {"X-data-parallel-rank": str(call.replica)}
    with reply.noting_breaks():
        async with session.post(call.path, json=body, headers=pin | _key_header(call.key)) as response:
            reply.status, reply.should_retry = response.status, response.headers.get("x-should-retry")
            if stall_s and response.connection and (transport := response.connection.transport):
                transport.pause_reading()
                await asyncio.sleep(stall_s)
                transport.resume_reading()
            if response.content_type == "text/event-stream":
                is_done = await _read_frames(response, reply, on_frame)
                if not (is_done if has_chunks else reply.has_ended) and not reply.is_abandoned:
                    reply.broken = "the stream ended before its last frame"
            else:
                reply.add(await response.json())
        if body.get("background") and not stream and not reply.failure:
            async with asyncio.timeout(CALL_TIMEOUT_S):
                path = f"{RESPONSES}/{reply.id}"
                while not (latest := await ask(session, "GET", path, call.key)).has_ended:  # noqa: ASYNC110
                    await asyncio.sleep(BACKGROUND_POLL_S)
                return latest
    return reply


async def _read_frames(
    response: aiohttp.ClientResponse, reply: Reply, on_frame: Callable[[Reply], bool | None]
) -> bool:
    """Return whether [DONE] came."""
    async for line in response.content:
        if line == b"data: [DONE]\n":
            return True
        if line.startswith(b":"):
            reply.keep_alives += 1
        elif line.startswith(b"data: "):
            frames = reply.frames
            reply.add(json.loads(line.removeprefix(b"data: ")))
            if reply.frames > frames and on_frame(reply):
                reply.is_abandoned = True
                response.close()
                break
    return False


def difference(reply: Reply, baseline: Reply) -> str | None:
    """Say where a reply departs from its baseline. A reply that was cut short need only begin like it."""
    is_cut = reply.is_abandoned or reply.failure is not None
    if not (
        reply.answers.keys() <= baseline.answers.keys()
        if is_cut
        else reply.answers.keys() == baseline.answers.keys()
    ):
        return f"it has the choices {sorted(reply.answers)}, not {sorted(baseline.answers)}"
    for index, answer in reply.answers.items():
        right = baseline.answers[index]
        is_whole = not is_cut or answer.ending is not None
        for name, unit in _UNITS.items():
            got, wanted = getattr(answer, name), getattr(right, name)
            if got != (wanted if is_whole else wanted[: len(got)]):
                at = next(i for i in range(len(got) + 1) if got[i : i + 1] != wanted[i : i + 1])
                return f"choice {index}, {unit} {at}: {got[at : at + 1]!r}, not {wanted[at : at + 1]!r}"
        if is_whole and answer.ending != right.ending:
            return f"choice {index} ended with {answer.ending}, not {right.ending}"
    return None
