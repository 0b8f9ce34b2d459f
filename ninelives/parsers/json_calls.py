"""Calls that are written in JSON, as `{"name": "f", "arguments": {"a": 1}}`. Many formats build on this."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ninelives.parsers.base import Tool, ToolCallConfig, ToolParser
from ninelives.parsers.input_grammars import quoted_input_rule
from ninelives.parsers.literals import HEX_DIGITS, WORDS, convert_escape, escape_text
from ninelives.parsers.reader import Reading, Sink, discard
from ninelives.parsers.rules import arguments_schema, arguments_style, json_rule, one_of
from ninelives.parsers.values import ValueWriter, parameter_kind, quoted

_QUOTES = ('"', "'")
_AS_JSON = WORDS | {"(": "[", ")": "]"}
_OPENERS, _CLOSERS = ("{", "[", "("), ("}", "]", ")")
_PUNCTUATION = (*_QUOTES, *WORDS, *_OPENERS, *_CLOSERS, ",")
_HEX = re.compile("[0-9a-fA-F]+")


class JsonToolParser(ToolParser):
    """The base of a format that holds JSON."""

    @classmethod
    def call_rule(cls, tool: Tool) -> str:
        """The Lark expression for a call to this tool, less the markers around it."""
        head = quoted(f'{{"name": {quoted(tool.name)}, "arguments": ')
        return f'{head} {cls.arguments_rule(tool)} "}}"'

    @classmethod
    def arguments_rule(cls, tool: Tool) -> str:
        """The Lark expression for this tool's arguments as JSON."""
        if tool.input_grammar:
            return rf'"{{\"input\": " {quoted_input_rule(tool.input_grammar)} "}}"'
        return json_rule(arguments_schema(tool), arguments_style(tool))

    @classmethod
    def write_call(cls, name: str, arguments: Mapping[str, Any]) -> str:
        return json.dumps({"name": name, "arguments": dict(arguments)}, ensure_ascii=False)

    def read_call_object(self) -> Reading[None]:
        """Read a call from after its opening brace. Arguments that come before the name must wait for it."""
        reader, count = self.reader, self.count
        early: list[str] = []
        has_arguments, tool = False, None
        while (yield from reader.skip_space()) in _QUOTES:
            key = yield from self.read_string()
            yield from reader.skip_space()
            if not (yield from reader.accept(":")):
                break
            first = yield from reader.skip_space()
            if key == "name" and first in _QUOTES and self.count == count:
                if not self.may_call(name := (yield from self.read_string())):
                    return
                self.begin_call(name)
                self.emit_arguments("".join(early))
                tool = self.config.tools.get(name)
            elif key in ("arguments", "parameters") and first in ("{", *_QUOTES) and not has_arguments:
                has_arguments = True
                sink = self.emit_arguments if self.count > count else early.append
                yield from self._read_arguments(first, sink, tool)
            else:
                yield from self.read_json(discard)
            yield from reader.skip_space()
            yield from reader.accept(",")
        yield from reader.accept("}")
        if self.count > count and not has_arguments and (self.is_whole or not reader.is_exhausted):
            self.emit_arguments("{}")

    def read_json_arguments(self, name: str) -> Reading[None]:
        """Read the arguments of the latest call, from before their opening brace."""
        yield from self._read_arguments("{", self.emit_arguments, self.config.tools.get(name))

    def read_json(self, sink: Sink, parameters: Mapping[str, Any] | None = None) -> Reading[None]:
        """Pass one value on as JSON, though it is a Python literal, or has raw line breaks.

        `parameters` is its schema, by which an argument loses its quotes where no string will do.

        One whose brackets do not balance ends at the call's closer. The closer may hold none of JSON's
        punctuation, as `Reader.until` would find that first.
        """
        reader, depth = self.reader, 0
        key: str | None = None  # of the argument that is being read
        markers = (self.closer, *_PUNCTUATION) if self.closer else _PUNCTUATION
        while marker := (yield from reader.until(markers, sink)):
            if marker == self.closer or (not depth and marker in (*_CLOSERS, ",")):
                reader.put_back(marker)
                return
            if marker in _QUOTES and parameters and depth == 1:
                key = yield from self._read_argument_string(marker, sink, parameters, key)
            elif marker in _QUOTES:
                yield from self._read_quoted(marker, sink)
            elif marker == ",":
                following, _ = yield from reader.look(_CLOSERS)
                sink("" if following else marker)
                key = None if depth == 1 else key
            else:
                sink(_AS_JSON.get(marker, marker))
                depth += (marker in _OPENERS) - (marker in _CLOSERS)
            if not depth:
                return

    def read_string(self) -> Reading[str]:
        parts: list[str] = []
        yield from self.read_json(parts.append)
        return _loaded("".join(parts))

    def _read_argument_string(
        self, quote: str, sink: Sink, parameters: Mapping[str, Any], key: str | None
    ) -> Reading[str]:
        """Read a key, or else the value of `key`. Return the key."""
        kind = None if key is None else parameter_kind(parameters, key)
        if key is not None and kind and "string" in kind.types:
            yield from self._read_quoted(quote, sink)
            return key
        parts: list[str] = []
        yield from self._read_quoted(quote, parts.append)
        text = _loaded(written := "".join(parts))
        if kind and text:
            writer = ValueWriter(kind, sink)
            writer.push(text)
            writer.close()
        else:
            sink(written)
        return text if key is None else key

    def _read_quoted(self, quote: str, sink: Sink) -> Reading[None]:
        reader = self.reader
        if (yield from reader.accept(2 * quote)):
            quote *= 3
        sink('"')
        while (
            marker := (yield from reader.until((quote, "\\"), lambda text: sink(escape_text(text))))
        ) == "\\":
            digits = HEX_DIGITS.get((yield from reader.peek()), 0)
            while len(reader.unread) <= digits and not reader.has_ended:
                yield
            has_digits = len(reader.unread) > digits and _HEX.fullmatch(reader.unread, 1, 1 + digits)
            sink(convert_escape(reader.take(1 + digits if has_digits else 1)))
        if marker:
            sink('"')

    def _read_arguments(self, first: str, sink: Sink, tool: Tool | None) -> Reading[None]:
        if first == "{":
            yield from self.read_json(sink, tool.parameters if tool and not self.config.is_enforced else None)
        else:  # JSON within a string, as a history may have shown it
            sink((yield from self.read_string()) or "{}")


class BareJsonToolParser(JsonToolParser):
    """With no --tool-call-parser, a grammar forces calls as JSON objects, one a line, with no markers."""

    @classmethod
    def grammar(cls, config: ToolCallConfig) -> list[str]:
        bodies = one_of("body", [cls.call_rule(tool) for tool in config.tools.values()])
        return [*bodies, r'calls: body ("\n" body)*']

    def read_output(self) -> Reading[None]:
        while not self.is_done and (yield from self.reader.skip_space()):
            yield from self.try_call(self.reader.take(1))

    def read_call(self, start: str) -> Reading[None]:
        if start == "{" or (yield from self.reader.accept("{")):
            yield from self.read_call_object()


def _loaded(string: str) -> str:
    """The value of a JSON string, or an empty text if it is not a whole one."""
    try:
        return str(json.loads(string, strict=False)).encode(errors="replace").decode()
    except ValueError:
        return ""
