"""Streams one request from an OpenAI-compatible server, notes when its chunks come, and checks its counts."""

import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Self

import aiohttp
import msgspec

from ninelives.bench.target import Settings, Target
from ninelives.bench.workloads import SampleRequest, as_text
from ninelives.errors import NinelivesError

CONNECT_TIMEOUT_S = 10.0
MAX_LINE_BYTES = 1 << 22
ADDED_TOKENS = 2  # a server may put special tokens of its own around a prompt of token ids


class ServerError(NinelivesError):
    """A server cannot be timed. The message is what it did, without its name: "answered 503"."""


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    def has_output(self) -> bool:
        delta = self.delta
        return bool(self.text or (delta and (delta.content or delta.reasoning or delta.reasoning_content)))


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


@dataclass(slots=True)
class RequestTiming:
    """What one request saw. Times are `perf_counter`'s."""

    sent_at: float
    chunk_times: list[float] = field(default_factory=list)  # of the chunks that had output
    usage: Usage = field(default_factory=Usage)
    has_finished: bool = False

    def add(self, line: bytes, now: float, hide_key: Callable[[bytes], bytes]) -> None:
        if not line.startswith(b"data:") or b"[DONE]" in line[:12]:
            return
        try:
            chunk = _decode_chunk(line[5:])
        except (msgspec.DecodeError, UnicodeDecodeError):
            # Some servers cut a character in two. That is no reason to lose the timing.
            chunk = _decode_invalid_utf8(line[5:], hide_key)
        if chunk.error:
            raise ServerError(f"failed in the middle of a stream: {_error_message(hide_key(line[5:]))}")
        self.usage = chunk.usage or self.usage
        for choice in chunk.choices or ():
            # A role may come before the first token and a finish after the last, and neither is a token.
            if choice.has_output() or (choice.finish_reason and not self.chunk_times):
                self.chunk_times.append(now)
            if choice.finish_reason:
                self.has_finished = True


class Client:
    """Its connections last for one run, so that none goes stale while other servers have their turns."""

    def __init__(self, target: Target, settings: Settings) -> None:
        self._target = target
        self._settings = settings
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=settings.timeout_s, sock_connect=CONNECT_TIMEOUT_S),
            headers={"Content-Type": "application/json", "Accept-Encoding": "identity"}
            | ({"Authorization": f"Bearer {target.api_key}"} if target.api_key else {}),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def first_model(self) -> str:
        async with self._request("GET", "/models") as response:
            with suppress(ValueError, msgspec.DecodeError, IndexError):
                return msgspec.json.decode(await _read_body(response), type=_Models).data[0].id
        raise ServerError("lists no model at /models; name one with --model.")

    def encode(self, request: SampleRequest) -> bytes:
        form = self._settings.form
        prompt = request.prompt if form == "ids" else as_text(request.prompt)
        body = {
            "model": self._target.model,
            **({"messages": [{"role": "user", "content": prompt}]} if form == "chat" else {"prompt": prompt}),
            "max_tokens": request.output,
            "ignore_eos": True,
            # Sampled, since greedy output falls into loops, which flatter speculative decoding.
            "temperature": 1.0,
            "top_k": 40,
            "seed": request.seed,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self._settings.extra_body,
        }
        return msgspec.json.encode({name: value for name, value in body.items() if value is not None})

    async def stream(
        self, request: SampleRequest, body: bytes, on_output: Callable[[], None] | None = None
    ) -> RequestTiming:
        """`on_output` is called once, at the first token. Raises ServerError."""
        path = "/chat/completions" if self._settings.form == "chat" else "/completions"
        timing, unread = RequestTiming(time.perf_counter()), b""
        async with self._request("POST", path, body) as response:
            if response.content_type != "text/event-stream":
                raise ServerError(
                    f"answered {path} with {_printable(response.content_type)}, not with a stream."
                )
            while data := await response.content.readany():
                now = time.perf_counter()
                *lines, unread = (unread + data).split(b"\n")
                for line in filter(None, lines):
                    timing.add(line, now, self._hide_key)
                if len(unread) > MAX_LINE_BYTES:
                    raise ServerError(f"sent a line of over {MAX_LINE_BYTES:,} bytes.")
                if on_output and timing.chunk_times:
                    on_output()
                    on_output = None
        self._check(request, timing)
        return timing

    def _check(self, request: SampleRequest, timing: RequestTiming) -> None:
        generated, counted, sent = (
            timing.usage.completion_tokens,
            timing.usage.prompt_tokens,
            len(request.prompt),
        )
        if not timing.has_finished:
            raise ServerError("ended a stream with no finish_reason.")
        if generated < 1 or counted < 1:
            raise ServerError("reported no usage; it must honour stream_options.include_usage.")
        if generated > request.output:
            raise ServerError(f"made {generated} tokens where {request.output} were asked for.")
        if generated < request.output and not self._settings.allows_short:
            raise ServerError(
                f"made {generated} tokens where {request.output} were asked for; "
                "if it cannot honour ignore_eos, pass --allow-short."
            )
        # Text has as many tokens as the server's vocabulary and template make of it, but no fewer than words.
        if counted < sent or (self._settings.form == "ids" and counted > sent + ADDED_TOKENS):
            raise ServerError(f"counted {counted} tokens in a prompt of {sent}; check its context length.")

    @asynccontextmanager
    async def _request(
        self, method: str, path: str, body: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self._target.url + path
        try:
            async with self._session.request(method, url, data=body, allow_redirects=False) as response:
                if response.status != 200:
                    message = self._hide_key(await _read_body(response))
                    advice = self._advice(response.status, path)
                    raise ServerError(
                        f"answered {path} with {response.status}: {_error_message(message)}{advice}"
                    )
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise ServerError(
                f"cannot be reached at {url} ({_connection_error(error)}); is it running?"
            ) from None
        except TimeoutError:
            limit_s = self._settings.timeout_s
            raise ServerError(f"did not finish a request in {limit_s:g} s; raise --timeout.") from None
        except (aiohttp.ClientError, OSError) as error:
            raise ServerError(f"broke off its answer to {path} ({type(error).__name__}).") from None

    def _hide_key(self, message: bytes) -> bytes:
        return message.replace(self._target.api_key.encode(), b"[key]") if self._target.api_key else message

    def _advice(self, status: int, path: str) -> str:
        if status in (401, 403):
            return " Check --api-key."
        if status == 404 or 300 <= status < 400:
            return (
                " Check the URL, or name a --model." if path == "/models" else " Check the URL and --model."
            )
        if status in (400, 422):
            return " See --vocab-size, --prompts and --extra-body, or give the workload other sizes."
        return ""


async def _read_body(response: aiohttp.ClientResponse) -> bytes:
    body = b""
    while len(body) < MAX_LINE_BYTES and (data := await response.content.readany()):
        body += data
    return body


def _decode_invalid_utf8(data: bytes, hide_key: Callable[[bytes], bytes]) -> _Chunk:
    try:
        return _decode_chunk(data.decode(errors="replace"))
    except msgspec.DecodeError:
        raise ServerError(f"sent a chunk that is not OpenAI's: {_error_message(hide_key(data))}") from None


def _error_message(body: bytes) -> str:
    """The message of an error body, in whichever of the usual places it is, as a sentence."""
    message: Any = body.decode(errors="replace")
    with suppress(msgspec.DecodeError, RecursionError):
        message = msgspec.json.decode(message)
    for key in ("error", "detail", "message"):
        message = message.get(key, message) if isinstance(message, dict) else message
    return (_printable(str(message)).rstrip(".") or "no reason given") + "."


def _printable(text: str) -> str:
    """A server's text, made safe for a terminal."""
    return " ".join("".join(c if c.isprintable() else " " for c in text[:300]).split())


def _connection_error(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"no connection in {CONNECT_TIMEOUT_S:g} s"
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed"
    number = getattr(error, "errno", None)
    return os.strerror(number) if number and number > 0 else "its name is not known"
