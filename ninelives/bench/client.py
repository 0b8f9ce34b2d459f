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
from ninelives.bench.workloads import Ask, as_text
from ninelives.errors import NinelivesError

CONNECT_TIMEOUT_S = 10.0
MAX_LINE_BYTES = 1 << 22
ADDED_TOKENS = 2  # a server may put marks of its own around a prompt of token ids


class ServerFault(NinelivesError):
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
class Trace:
    """What one request saw. Times are `perf_counter`'s."""

    sent_at: float
    arrivals: list[float] = field(default_factory=list)  # of the chunks that had output
    usage: Usage = field(default_factory=Usage)
    has_finished: bool = False

    def add(self, line: bytes, now: float, hide_key: Callable[[bytes], bytes]) -> None:
        if not line.startswith(b"data:") or b"[DONE]" in line[:12]:
            return
        try:
            chunk = _decode_chunk(line[5:])
        except (msgspec.DecodeError, UnicodeDecodeError):
            # Some servers cut a character in two. That is no reason to lose the timing.
            chunk = _read_damaged(line[5:], hide_key)
        if chunk.error:
            raise ServerFault(f"failed in the middle of a stream: {_reason(hide_key(line[5:]))}")
        self.usage = chunk.usage or self.usage
        for choice in chunk.choices or ():
            # A role may come before the first token and a finish after the last, and neither is a token.
            if choice.has_output() or (choice.finish_reason and not self.arrivals):
                self.arrivals.append(now)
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
        async with self._exchange("GET", "/models") as response:
            with suppress(ValueError, msgspec.DecodeError, IndexError):
                return msgspec.json.decode(await _head(response), type=_Models).data[0].id
        raise ServerFault("lists no model at /models; name one with --model.")

    def encode(self, ask: Ask) -> bytes:
        form = self._settings.form
        prompt = ask.prompt if form == "ids" else as_text(ask.prompt)
        body = {
            "model": self._target.model,
            **({"messages": [{"role": "user", "content": prompt}]} if form == "chat" else {"prompt": prompt}),
            "max_tokens": ask.output,
            "ignore_eos": True,
            # Sampled, since greedy output falls into loops, which flatter speculative decoding.
            "temperature": 1.0,
            "top_k": 40,
            "seed": ask.seed,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self._settings.extra_body,
        }
        return msgspec.json.encode({name: value for name, value in body.items() if value is not None})

    async def stream(self, ask: Ask, body: bytes, on_output: Callable[[], None] | None = None) -> Trace:
        """`on_output` is called once, at the first token. Raises ServerFault."""
        path = "/chat/completions" if self._settings.form == "chat" else "/completions"
        trace, unread = Trace(time.perf_counter()), b""
        async with self._exchange("POST", path, body) as response:
            if response.content_type != "text/event-stream":
                raise ServerFault(f"answered {path} with {_plain(response.content_type)}, not with a stream.")
            while data := await response.content.readany():
                now = time.perf_counter()
                *lines, unread = (unread + data).split(b"\n")
                for line in filter(None, lines):
                    trace.add(line, now, self._hide_key)
                if len(unread) > MAX_LINE_BYTES:
                    raise ServerFault(f"sent a line of over {MAX_LINE_BYTES:,} bytes.")
                if on_output and trace.arrivals:
                    on_output()
                    on_output = None
        self._check(ask, trace)
        return trace

    def _check(self, ask: Ask, trace: Trace) -> None:
        made, read, sent = trace.usage.completion_tokens, trace.usage.prompt_tokens, len(ask.prompt)
        if not trace.has_finished:
            raise ServerFault("ended a stream with no finish_reason.")
        if made < 1 or read < 1:
            raise ServerFault("reported no usage; it must honour stream_options.include_usage.")
        if made > ask.output:
            raise ServerFault(f"made {made} tokens where {ask.output} were asked for.")
        if made < ask.output and not self._settings.allows_short:
            raise ServerFault(
                f"made {made} tokens where {ask.output} were asked for; "
                "if it cannot honour ignore_eos, pass --allow-short."
            )
        # Text has as many tokens as the server's vocabulary and template make of it, but no fewer than words.
        if read < sent or (self._settings.form == "ids" and read > sent + ADDED_TOKENS):
            raise ServerFault(f"counted {read} tokens in a prompt of {sent}; check its context length.")

    @asynccontextmanager
    async def _exchange(
        self, method: str, path: str, body: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self._target.url + path
        try:
            async with self._session.request(method, url, data=body, allow_redirects=False) as response:
                if response.status != 200:
                    said = self._hide_key(await _head(response))
                    advice = self._advice(response.status, path)
                    raise ServerFault(f"answered {path} with {response.status}: {_reason(said)}{advice}")
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise ServerFault(f"cannot be reached at {url} ({_cause(error)}); is it running?") from None
        except TimeoutError:
            limit_s = self._settings.timeout_s
            raise ServerFault(f"did not finish a request in {limit_s:g} s; raise --timeout.") from None
        except (aiohttp.ClientError, OSError) as error:
            raise ServerFault(f"broke off its answer to {path} ({type(error).__name__}).") from None

    def _hide_key(self, said: bytes) -> bytes:
        return said.replace(self._target.api_key.encode(), b"[key]") if self._target.api_key else said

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


async def _head(response: aiohttp.ClientResponse) -> bytes:
    body = b""
    while len(body) < MAX_LINE_BYTES and (data := await response.content.readany()):
        body += data
    return body


def _read_damaged(data: bytes, hide_key: Callable[[bytes], bytes]) -> _Chunk:
    try:
        return _decode_chunk(data.decode(errors="replace"))
    except msgspec.DecodeError:
        raise ServerFault(f"sent a chunk that is not OpenAI's: {_reason(hide_key(data))}") from None


def _reason(body: bytes) -> str:
    """The message of an error body, in whichever of the usual places it is, as a sentence."""
    said: Any = body.decode(errors="replace")
    with suppress(msgspec.DecodeError, RecursionError):
        said = msgspec.json.decode(said)
    for key in ("error", "detail", "message"):
        said = said.get(key, said) if isinstance(said, dict) else said
    return (_plain(str(said)).rstrip(".") or "no reason given") + "."


def _plain(text: str) -> str:
    """A server's words, made safe for a terminal."""
    return " ".join("".join(c if c.isprintable() else " " for c in text[:300]).split())


def _cause(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"no connection in {CONNECT_TIMEOUT_S:g} s"
    if isinstance(error, aiohttp.ClientSSLError):
        return "TLS failed"
    number = getattr(error, "errno", None)
    return os.strerror(number) if number and number > 0 else "its name is not known"
