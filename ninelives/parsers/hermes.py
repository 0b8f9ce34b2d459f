r"""The tool calls of Hermes and Qwen3.

<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from ninelives.parsers.base import ToolCallConfig
from ninelives.parsers.json_calls import JsonToolParser
from ninelives.parsers.reader import Reading
from ninelives.parsers.rules import calls_after_opener, one_of
from ninelives.parsers.values import quoted


class HermesToolParser(JsonToolParser):
    names: ClassVar[tuple[str, ...]] = ("hermes",)
    opener = "<tool_call>"
    closer = "</tool_call>"
    marker_tokens = (opener, closer)
    template_markers: ClassVar[tuple[str, ...]] = (opener,)
    result_markers = ("<tool_response>", "</tool_response>")

    @classmethod
    def grammar(cls, config: ToolCallConfig) -> list[str]:
        opener, closer = quoted(cls.opener), quoted(f"\n{cls.closer}")
        return [
            *one_of("body", [cls.call_rule(tool) for tool in config.tools.values()]),
            rf'call: "\n" body {closer}',
            rf'more: ("\n" {opener} call)*',
            *calls_after_opener(config, cls.opener, "call more"),
        ]

    @classmethod
    def write_call(cls, name: str, arguments: Mapping[str, Any]) -> str:
        return f"{cls.opener}\n{super().write_call(name, arguments)}\n{cls.closer}"

    def read_call(self, start: str) -> Reading[None]:
        """A model may put its JSON in a fence, and several calls between one pair of markers."""
        reader, count = self.reader, self.count
        yield from self.skip_openers()
        for wrapper in ("```", "json", "["):
            if (yield from reader.accept(wrapper)):
                yield from reader.skip_space()
        while (yield from reader.accept("{")):
            yield from self.read_call_object()
            if self.count == count or self.config.is_single:
                return
            count = self.count
            following, end = yield from reader.look((",",))
            following, end = yield from reader.look(("{",), end if following else 0)
            if not following:
                return
            reader.take(end - 1)

    def skip_openers(self) -> Reading[None]:
        """Read the whitespace after the opener, and any repeat of it."""
        yield from self.reader.skip_space()
        while (yield from self.reader.accept(self.opener)):
            yield from self.reader.skip_space()
