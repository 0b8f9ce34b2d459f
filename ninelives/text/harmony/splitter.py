"""Splits an output in Harmony into reasoning, text and tool calls.

Only a marker's own token is a marker. The same characters in other tokens are text, so a model that repeats
what a user or a web page spelled out changes no channel and makes no call.
"""

from array import array
from collections.abc import Mapping
from typing import Literal, NamedTuple

from msgspec.structs import replace

from ninelives.parsers.base import ToolCall, ToolCallConfig, ToolParser
from ninelives.parsers.harmony import (
    CALL,
    CHANNEL,
    END,
    FUNCTIONS,
    MESSAGE,
    RETURN,
    START,
    HarmonyToolParser,
    call_header,
    read_header,
    split_unended_header,
)
from ninelives.text.splitter import SplitOutput, TokenCounts

MAX_HEADER_CHARS = 512  # a longer one is the text of a message
_SEPARATOR = "\n\n"  # between two messages of one kind

Kind = Literal["reasoning", "text", "call", "dropped"]


class HarmonyConfig(NamedTuple):
    markers: Mapping[int, str]  # by token id
    start: Literal["header", "reasoning", "text"]  # where the prompt ends
    header: str  # what the prompt has of it
    shows_reasoning: bool
    tool_config: ToolCallConfig | None
    size_chars: int  # of the tools


class _Message(NamedTuple):
    kind: Kind
    recipient: str = ""
    is_continued: bool = False  # what looked like its header was a stray marker in the message before


class _BodyParser(HarmonyToolParser):
    """Reads a call whose end the splitter finds by its token, so no text may pass for the closer."""

    closer = "\ud800"  # half of a surrogate pair, which is in no output


class HarmonySplitter:
    """It is used as a `Splitter` is. A message stays the current one until the next header has ended."""

    trailing_text = ""  # text after a call is given as it comes

    def __init__(self, config: HarmonyConfig) -> None:
        self.has_calls = False
        self.is_done = False  # the one call that was allowed has been made
        self.is_stoppable = False  # whether text that the stop strings hold back may still become one
        self._config = config
        self._kind: Kind = "dropped" if config.start == "header" else config.start
        self._header: str | None = config.header if config.start == "header" else None  # None in a body
        self._header_tokens = 0
        self._has_marker = False  # in what the model has written of the header
        self._is_interrupted = False  # the header began in a body, which had not ended
        self._messages = 0 if config.start == "header" else 1
        self._before: _Message | None = None  # what this token begins before its text, and after it
        self._after: _Message | None = None
        self._parser: ToolParser | None = None  # of the call that is being read
        self._calls = 0
        self._has_body = False
        self._written: set[Kind] = set()
        self._reasoning_totals = array("I", [0])  # before each token, and after the last
        self._is_hidden = bytearray()  # for each token: whether it adds nothing to the text or the calls

    def delta_end(self, start: int, end: int) -> int:
        """A delta ends with the message of the answer that it has, since reasoning may follow that."""
        last = self._is_hidden.find(b"\0\1", start, end)
        return end if last < 0 else last + 1

    def counts(self, start: int, end: int) -> TokenCounts:
        """A header's tokens count once it has ended, so no later token changes what a delta has counted."""
        first_shown = self._is_hidden.find(0, start, end)
        reasoning = self._reasoning_totals[end] - self._reasoning_totals[start]
        return TokenCounts(reasoning, (end if first_shown < 0 else first_shown) - start)

    def expect(self, token: int, piece: bytes, text: str, *, is_last: bool) -> tuple[str, str]:
        """Note a new token. Of the text that it adds, return what is safe from stop strings, and the rest."""
        marker = self._config.markers.get(token, "")
        if marker and self._is_in_arguments() and marker not in (END, CALL, RETURN):
            marker = ""  # the call may write about Harmony
        text = text.removesuffix(marker)
        self._reasoning_totals.append(self._reasoning_totals[-1])
        kind: Kind
        if self._header is None:
            kind = self._kind
            self._reasoning_totals[-1] += kind == "reasoning"
            self._take_in_body(marker)
        else:
            text = self._take_in_header(text, marker, is_last=is_last)
            kind = self._before.kind if self._before else "dropped"
        self.is_stoppable = kind in ("text", "call") and bool(text or self._header is None)
        return ("", text) if self.is_stoppable else (text, "")

    def split(self, text: str, *, is_last: bool, is_whole: bool) -> SplitOutput:
        """Take the text that has been released."""
        before, after, self._before, self._after = self._before, self._after, None, None
        calls = self._begin(before) if before else []
        kind, is_in_answer = self._kind, self.is_stoppable
        if self._parser:
            self._has_body |= bool(text.strip())
            calls += self._read_call(self._parser, text)
        elif text and kind != "call":
            text = _SEPARATOR + text if kind in self._written and not self._has_body else text
            self._has_body = True
            self._written.add(kind)
        if after:
            calls += self._begin(after)
        if is_last or (self._header is not None and not self.is_stoppable):
            calls += self._end_call(is_whole=is_whole or self._header is not None)
        shown = text if kind == "text" else ""
        self.has_calls |= bool(calls)
        self._is_hidden.append(not (is_in_answer or shown or calls))
        return SplitOutput(
            text if kind == "reasoning" and self._config.shows_reasoning else "", shown, calls or ()
        )

    def _is_in_arguments(self) -> bool:
        return self._header is None and self._has_body and bool(self._parser and not self._parser.is_done)

    def _take_in_body(self, marker: str) -> None:
        if marker in (END, CALL, RETURN, START, CHANNEL):
            self._begin_header(marker)
            self._is_interrupted = self._has_marker and self._kind != "call"

    def _begin_header(self, marker: str) -> None:
        self._has_marker = marker in (START, CHANNEL)
        self._header, self._header_tokens = marker if self._has_marker else "", 0
        self._is_interrupted = False

    def _take_in_header(self, text: str, marker: str, *, is_last: bool) -> str:
        """Return the start of a message whose header the model did not end."""
        header = f"{self._header}{text}"
        self._header_tokens += 1
        if marker == MESSAGE:
            is_first = not self._messages and CHANNEL in header
            self._after, self._header = self._message(header, "reasoning" if is_first else "text"), None
            self._count_header(self._after)
            return ""
        if marker in (START, END, CALL, RETURN):
            text = self._run_on(header, marker)
            self._begin_header(marker)
            self._header_tokens += marker == START
            return text
        header = self._header = header + marker
        self._has_marker |= bool(marker)
        if len(header) <= MAX_HEADER_CHARS and not (is_last and self._is_plain_text(header)):
            return ""
        text = self._run_on(header, "")
        self._header = None if self._before else ""
        return text

    def _is_plain_text(self, header: str) -> bool:
        """Whether a header that was cut short cannot have been one."""
        words, rest = split_unended_header(header)
        if self._is_interrupted:
            return words in (START, CHANNEL) and not rest[:1].isalpha()
        return not self._has_marker and words == self._config.header and not " to".startswith(rest)

    def _run_on(self, header: str, closer: str) -> str:
        """Begin the message that a header has run on into, if it has, and return its text."""
        words, rest = split_unended_header(header)
        is_followed = closer in (START, END, CALL)  # by another message, so this is not the answer
        message = self._message(words, self._kind if self._is_interrupted else "text")
        is_continued = self._is_interrupted and message.kind == self._kind
        if message.kind == "text" and is_followed and not (is_continued or words.endswith("final")):
            message = _Message("reasoning")
        if not rest.strip() and not (message.kind == "call" and closer == CALL):
            return ""
        self._before = message._replace(is_continued=is_continued)
        self._count_header(message)
        return rest.lstrip() if self._has_marker and not is_continued else rest

    def _message(self, header: str, other: Kind) -> _Message:
        """`other` is the kind of one that names no channel."""
        tools = self._config.tool_config
        channel, recipient, is_own = read_header(header, tools.tools if tools else ())
        if not is_own:
            return _Message("dropped")
        if recipient:
            return _Message("call", recipient) if tools else _Message("reasoning")
        return _Message("reasoning" if channel == "analysis" else "text" if channel else other)

    def _count_header(self, message: _Message) -> None:
        self._reasoning_totals[-1] += self._header_tokens if message.kind == "reasoning" else 0

    def _begin(self, message: _Message) -> list[ToolCall]:
        calls = self._end_call(is_whole=True)
        self._kind, self._has_body = message.kind, message.is_continued
        self._messages += 1
        if message.kind == "call" and (tools := self._config.tool_config):
            parser = self._parser = _BodyParser(replace(tools, other_content="nothing", is_single=True))
            self._calls += 1
            calls += self._read_call(parser, call_header(FUNCTIONS + message.recipient))
        return calls

    def _read_call(self, parser: ToolParser, text: str) -> list[ToolCall]:
        return [] if parser.is_done else self._numbered(parser.push(text)[1], is_over=parser.is_done)

    def _end_call(self, *, is_whole: bool) -> list[ToolCall]:
        parser, self._parser = self._parser, None
        if parser is None or parser.is_done:
            return []
        return self._numbered(parser.finish("", is_whole=is_whole)[1], is_over=is_whole)

    def _numbered(self, pieces: list[ToolCall], *, is_over: bool) -> list[ToolCall]:
        tools = self._config.tool_config
        self.is_done |= is_over and tools is not None and tools.is_single
        return [replace(piece, index=self._calls - 1) for piece in pieces]
