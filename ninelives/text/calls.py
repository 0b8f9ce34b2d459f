"""Parses the tool calls out of an answer, as it streams.

    json  <tool_call>\\n{"name": "f", "arguments": {"a": 1}}\\n</tool_call>
    xml   <tool_call>\\n<function=f>\\n<parameter=a>\\n1\\n</parameter>\\n</function>\\n</tool_call>
    bare  {"name": "f", "arguments": {"a": 1}}

A call exists from the moment that its name is known. Markup that never gets so far is text after all.
"""

import json
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from ninelives.text.reader import Reader, Reading, Sink, discard
from ninelives.text.tools import CALL_CLOSER, CALL_OPENER, NAME, ToolCall, ToolCallConfig
from ninelives.text.values import ValueWriter, parameter_types, quoted

FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"

_EXACT_ENDS = (f"\n{PARAMETER_END}",)
_NEXT_TAGS = (PARAMETER, FUNCTION_END, CALL_CLOSER)
_LOOSE_ENDS = (*_EXACT_ENDS, PARAMETER_END, *(f"\n{tag}" for tag in _NEXT_TAGS))  # models forget a tag
_ESCAPES = {code: quoted(chr(code))[1:-1] for code in range(32)}  # models break lines inside JSON strings


class _Trailer(NamedTuple):
    """All that lies between the end of a call's arguments and the next call."""

    is_tagged: bool  # the call began with the opening tag, so that all before a closing one is markup
    parts: list[str]

    def text(self) -> str:
        before, closer, after = "".join(self.parts).partition(CALL_CLOSER)
        return (after if closer or self.is_tagged else before).strip()


class CallParser:
    """Gives the text before the first call, and the calls. The whitespace around a call is dropped.

    Text between and after the calls waits in `trailing_text`, so that it never comes among the pieces of one.
    """

    def __init__(self, tool_config: ToolCallConfig) -> None:
        self.count = 0  # of calls begun
        self.is_done = False  # the one call that was allowed is over
        self._tool_config = tool_config
        self._reader = Reader()
        self._is_whole = False
        self._texts: list[str] = []
        self._spaces: list[str] = []
        self._pieces: list[ToolCall] = []
        self._has_text = False  # before the first call
        self._trailers: list[_Trailer] = []  # one for each call
        self._parse = self._parse_output()

    @property
    def trailing_text(self) -> str:
        """Read it at the end. What followed each call is set off from earlier text by a line break."""
        texts = [text for trailer in self._trailers if (text := trailer.text())]
        return "\n".join(["", *texts] if self._has_text else texts)

    def push(self, text: str) -> tuple[str, list[ToolCall]]:
        if self._is_plain_text(text):
            self._has_text = self._has_text or bool(text)
            return text, []
        self._reader.unread += text
        next(self._parse, None)
        texts, pieces, self._texts, self._pieces = self._texts, self._pieces, [], []
        return "".join(texts), merge_call_deltas(pieces) if pieces else []

    def finish(self, text: str, *, is_whole: bool) -> tuple[str, list[ToolCall]]:
        """Arguments that were cut short stay unclosed, so that nobody takes them for the model's intent."""
        self._reader.has_ended, self._is_whole = True, is_whole
        return self.push(text)

    def _is_plain_text(self, text: str) -> bool:
        """A short cut for most tokens: no call has begun, nothing is held back, and nothing need be."""
        reader, tool_config = self._reader, self._tool_config
        if self.count or reader.unread or reader.record is not None or reader.has_ended or any(self._spaces):
            return False
        return (
            tool_config.other_content == "text"
            and tool_config.form != "bare"
            and "<" not in text
            and text == text.rstrip()
        )

    def _parse_output(self) -> Reading[None]:
        tool_config, reader = self._tool_config, self._reader
        is_loose = tool_config.form == "xml" and not tool_config.is_enforced
        openers = (CALL_OPENER, FUNCTION) if is_loose else (CALL_OPENER,)
        if tool_config.form == "bare":
            while not self.is_done and (yield from reader.skip_space()):
                yield from self._call(reader.take(1))
        elif tool_config.other_content != "format" or (yield from self._begins_with_a_call()):
            while not self.is_done and (opener := (yield from reader.until(openers, self._emit_text))):
                yield from self._call(opener)
            self._texts += () if self.count else self._spaces

    def _begins_with_a_call(self) -> Reading[bool]:
        """Otherwise the answer is in the request's format, where a tag is only text."""
        reader = self._reader
        if (yield from reader.accept(CALL_OPENER)):
            reader.put_back(CALL_OPENER)
            return True
        while (yield from reader.peek()):
            self._texts.append(reader.take(len(reader.unread)))
        return False

    def _emit_text(self, text: str) -> None:
        if self._tool_config.other_content != "text":
            return
        if self._trailers:
            self._trailers[-1].parts.append(text)
            return
        if words := text.rstrip():
            self._has_text = True
            self._texts += (*self._spaces, words)
            self._spaces.clear()
        self._spaces.append(text[len(words) :])

    def _call(self, opener: str) -> Reading[None]:
        reader, count = self._reader, self.count
        reader.record = markup = [opener]
        if opener == CALL_OPENER:
            yield from reader.skip_space()
        if opener == FUNCTION:
            yield from self._function(must_be_known=True)
        elif opener == "{" or (yield from reader.accept("{")):
            yield from self._object()
        elif self._tool_config.form == "xml" and (yield from reader.accept(FUNCTION)):
            yield from self._function(must_be_known=False)
        reader.record = None
        if self.count == count:
            self._emit_text("".join(markup))
        else:
            self._trailers.append(_Trailer(is_tagged=opener == CALL_OPENER, parts=[]))
            self.is_done = self._tool_config.is_single and not reader.is_exhausted

    def _begin_call(self, name: str) -> None:
        self._reader.record = None
        self._pieces.append(ToolCall(self.count, name))
        self.count += 1

    def _emit_arguments(self, text: str) -> None:
        if text:
            self._pieces.append(ToolCall(self.count - 1, "", text))

    def _function(self, *, must_be_known: bool) -> Reading[None]:
        reader, name = self._reader, (yield from self._label())
        tool = self._tool_config.tools.get(name)
        if not NAME.fullmatch(name) or (must_be_known and tool is None):
            return
        self._begin_call(name)
        self._emit_arguments("{")
        separator, marker = "", ""
        while True:
            if marker not in _NEXT_TAGS:
                marker = yield from reader.until(_NEXT_TAGS)
            if marker != PARAMETER:
                break
            key, marker = (yield from self._label()), ""
            if key:
                self._emit_arguments(f"{separator}{quoted(key)}: ")
                types = parameter_types((tool and tool.parameters) or {}, key)
                separator, marker = ", ", (yield from self._value(ValueWriter(types, self._emit_arguments)))
        if marker or self._is_whole:
            self._emit_arguments("}")
        if marker == CALL_CLOSER:
            reader.put_back(marker)

    def _label(self) -> Reading[str]:
        parts: list[str] = []
        marker = yield from self._reader.until((">", "\n"), parts.append)
        return "".join(parts) if marker == ">" else ""

    def _value(self, writer: ValueWriter) -> Reading[str]:
        yield from self._reader.accept("\n")
        ends = _EXACT_ENDS if self._tool_config.is_enforced else _LOOSE_ENDS
        marker = yield from self._reader.until(ends, writer.push)
        if marker or self._is_whole:
            writer.close()
        return marker.lstrip()

    def _object(self) -> Reading[None]:
        """The name nearly always comes first. Arguments that come before it must wait for it."""
        reader, count = self._reader, self.count
        early: list[str] = []
        has_arguments = False
        while (yield from reader.skip_space()) == '"':
            key = yield from self._string()
            yield from reader.skip_space()
            if not (yield from reader.accept(":")):
                break
            first = yield from reader.skip_space()
            if key == "name" and first == '"' and self.count == count:
                if not NAME.fullmatch(name := (yield from self._string())):
                    return
                self._begin_call(name)
                self._emit_arguments("".join(early))
            elif key in ("arguments", "parameters") and first in ("{", '"') and not has_arguments:
                has_arguments = True
                yield from self._arguments(
                    first, self._emit_arguments if self.count > count else early.append
                )
            else:
                yield from self._json(discard)
            yield from reader.skip_space()
            yield from reader.accept(",")
        yield from reader.accept("}")
        if self.count > count and not has_arguments and (self._is_whole or not reader.is_exhausted):
            self._emit_arguments("{}")

    def _arguments(self, first: str, sink: Sink) -> Reading[None]:
        if first == "{":
            yield from self._json(sink)
        else:  # JSON within a string, as a history may have shown it
            sink((yield from self._string()) or "{}")

    def _string(self) -> Reading[str]:
        parts: list[str] = []
        yield from self._json(parts.append)
        try:
            return str(json.loads("".join(parts), strict=False)).encode(errors="replace").decode()
        except ValueError:
            return ""

    def _json(self, sink: Sink) -> Reading[None]:
        """Pass one value on. One whose brackets do not balance ends at the call's closing tag."""
        reader, depth = self._reader, 0

        def escaping(text: str) -> None:
            sink(text.translate(_ESCAPES))

        while marker := (yield from reader.until(('"', "{", "[", "}", "]", ",", CALL_CLOSER), sink)):
            if marker == CALL_CLOSER or (not depth and marker in "}],"):
                reader.put_back(marker)
                return
            sink(marker)
            depth += (marker in "{[") - (marker in "}]")
            while marker == '"' and (inner := (yield from reader.until(('"', "\\"), escaping))):
                sink(inner)
                if inner == '"':
                    break
                yield from reader.peek()
                sink(reader.take(1))
            if not depth:
                return


def merge_call_deltas(pieces: Iterable[ToolCall]) -> list[ToolCall]:
    """Join the pieces of each call."""
    calls = []
    for index, group in groupby(pieces, lambda piece: piece.index):
        own = list(group)
        calls.append(ToolCall(index, own[0].name, "".join(piece.arguments for piece in own)))
    return calls
