"""Makes one call over HTTP and folds its reply, streamed or plain, into one shape that can be compared."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass, field

import aiohttp

from ninelives.chaos.live.catalogue import Call, Json

CALL_TIMEOUT_S = 600.0


@dataclass
class Answer:
    """One choice. The arguments of a tool call count as text."""

    tokens: list[int] = field(default_factory=list)
    text: str = ""
    logprobs: list[object] = field(default_factory=list)
    ending: tuple[object, object] | None = None

    @property
    def has_stopped_naturally(self) -> bool:
        """Neither `max_tokens` nor a stop string cut it short."""
        return self.ending is not None and self.ending[0] == "stop" and not isinstance(self.ending[1], str)

    def add(self, choice: Json) -> None:
        self.tokens += choice.get("token_ids") or []
        message = choice.get("delta") or choice.get("message") or {}
        self.text += choice.get("text") or message.get("content") or ""
        self.text += "".join(call["function"]["arguments"] for call in message.get("tool_calls", ()))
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

    @property
    def token_count(self) -> int:
        return sum(len(answer.tokens) for answer in self.answers.values())

    @property
    def failure(self) -> str | None:
        return self.broken or (f"{self.error['code']} {self.error['message']}" if self.error else None)

    def add(self, frame: Json) -> None:
        self.error = frame.get("error", self.error)
        for choice in frame.get("choices", ()):
            self.answers.setdefault(choice["index"], Answer()).add(choice)


def open_session(url: str, key: str = "") -> aiohttp.ClientSession:
    """A connection a call, so that a disconnect is real and a server at rest holds none."""
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    timeout = aiohttp.ClientTimeout(total=CALL_TIMEOUT_S)
    headers = {"x-api-key": key} if key else {}
    return aiohttp.ClientSession(
        url, connector=connector, timeout=timeout, headers=headers, read_bufsize=1 << 20
    )


async def send(
    session: aiohttp.ClientSession,
    call: Call,
    *,
    stream: bool,
    on_frame: Callable[[Reply], bool | None] = lambda reply: None,
    stall_s: float = 0.0,
) -> Reply:
    """`on_frame` sees a stream grow, and hangs up by returning True. For `stall_s`, nothing is read."""
    reply = Reply()
    try:
        body = call.body | {"stream": stream, "return_token_ids": True}
        headers = {} if call.replica is None else {"X-data-parallel-rank": str(call.replica)}
        async with session.post(call.path, json=body, headers=headers) as response:
            reply.status, reply.should_retry = response.status, response.headers.get("x-should-retry")
            if stall_s and response.connection and (transport := response.connection.transport):
                transport.pause_reading()
                await asyncio.sleep(stall_s)
                transport.resume_reading()
            if response.content_type == "text/event-stream":
                await _read_frames(response, reply, on_frame)
            else:
                reply.add(await response.json())
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        reply.broken = f"{type(error).__name__}: {error}"
    return reply


async def _read_frames(
    response: aiohttp.ClientResponse, reply: Reply, on_frame: Callable[[Reply], bool | None]
) -> None:
    async for line in response.content:
        if line == b"data: [DONE]\n":
            return
        if line.startswith(b":"):
            reply.keep_alives += 1
        elif line.startswith(b"data: "):
            reply.add(json.loads(line.removeprefix(b"data: ")))
            if on_frame(reply):
                reply.is_abandoned = True
                response.close()
                return
    reply.broken = "the stream ended without [DONE]"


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
        for name, unit in (("tokens", "token"), ("text", "character"), ("logprobs", "logprob")):
            got, wanted = getattr(answer, name), getattr(right, name)
            if got != (wanted if is_whole else wanted[: len(got)]):
                at = next(i for i in range(len(got) + 1) if got[i : i + 1] != wanted[i : i + 1])
                return f"choice {index}, {unit} {at}: {got[at : at + 1]!r}, not {wanted[at : at + 1]!r}"
        if is_whole and answer.ending != right.ending:
            return f"choice {index} ended with {answer.ending}, not {right.ending}"
    return None
