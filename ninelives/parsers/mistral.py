"""The tool calls and the thinking of Mistral's models. The first form is that of the newer ones.

[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"a": 1}
[TOOL_CALLS][{"name": "f", "arguments": {"a": 1}, "id": "a1b2c3d4e"}]

The id may be left out, and is dropped: each protocol gives a call an id of its own kind.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from ninelives.parsers.base import ReasoningParser, ToolCallConfig
from ninelives.parsers.json_calls import JsonToolParser
from ninelives.parsers.reader import Reading
from ninelives.parsers.rules import calls_after_opener, one_of
from ninelives.parsers.values import quoted

CALL_ID, ARGS = "[CALL_ID]", "[ARGS]"

_ID_PART = re.compile(r"[\w-]+")


class MistralToolParser(JsonToolParser):
    names = ("mistral",)
    opener = "[TOOL_CALLS]"
    marker_tokens = (opener, CALL_ID, ARGS)
    template_markers = (opener,)

    @classmethod
    def grammar(cls, config: ToolCallConfig) -> list[str]:
        """It allows both forms, so that the model can take its own."""
        tools = list(enumerate(config.tools.values()))
        named = [f"{quoted(tool.name)} between arguments{index}" for index, tool in tools]
        listed = [
            quoted(f'{{"name": {quoted(tool.name)}, "arguments": ') + f" arguments{index} end"
            for index, tool in tools
        ]
        return [
            *(f"arguments{index}: {cls.arguments_rule(tool)}" for index, tool in tools),
            *one_of("named", named),
            *one_of("listed", listed),
            "ID: /[A-Za-z0-9]{9}/",
            f"between: ({quoted(CALL_ID)} ID)? {quoted(ARGS)}",
            r'end: (", \"id\": \"" ID "\"")? "}"',
            f'run: named ({quoted(cls.opener)} named)* | " "? "[" listed (", " listed)* "]"',
            *calls_after_opener(config, cls.opener, "run"),
        ]

    @classmethod
    def write_call(cls, name: str, arguments: Mapping[str, Any]) -> str:
        return f"{cls.opener}{name}{ARGS}{json.dumps(dict(arguments), ensure_ascii=False)}"

    def read_call(self, start: str) -> Reading[None]:
        if name := (yield from self.read_name((CALL_ID, ARGS))):
            yield from self._read_named(name)
        else:
            yield from self._read_list()

    def _read_named(self, name: str) -> Reading[None]:
        reader = self.reader
        marker = yield from reader.expect((CALL_ID, ARGS))
        if marker == CALL_ID:
            while (yield from reader.peek()) and (part := _ID_PART.match(reader.unread)):
                reader.take(part.end())
            marker = yield from reader.expect((ARGS,))
        if not self.may_call(name) or not (marker or name in self.config.tools):
            return
        first = yield from reader.skip_space()
        if first == "{":
            self.begin_call(name)
            yield from self.read_json_arguments(name)
        elif marker and not first and self.is_whole:
            self.begin_call(name)
            self.emit_arguments("{}")

    def _read_list(self) -> Reading[None]:
        reader = self.reader
        if (yield from reader.look((self.opener,)))[0]:
            return
        yield from reader.expect(("[",))
        while (yield from reader.expect(("{",))):
            count = self.count
            yield from self.read_call_object()
            if self.count == count or self.config.is_single or (yield from reader.expect((",", "]"))) != ",":
                return


class MistralReasoningParser(ReasoningParser):
    names = ("mistral",)
    opener = "[THINK]"
    closer = "[/THINK]"
