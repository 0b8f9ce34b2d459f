r"""The tool calls and the thinking of MiniMax M2. One pair of markers holds all of a turn's calls.

<minimax:tool_call>\n<invoke name="f">\n<parameter name="a">1</parameter>\n</invoke>\n</minimax:tool_call>
"""

from collections.abc import Mapping
from typing import Any

from ninelives.parsers.base import ReasoningParser, ToolCallConfig
from ninelives.parsers.reader import Reading
from ninelives.parsers.rules import calls_after_opener, one_of, raw_string_rule
from ninelives.parsers.tagged_calls import TaggedToolParser
from ninelives.parsers.values import quoted


class MinimaxM2ToolParser(TaggedToolParser):
    names = ("minimax_m2",)
    opener = "<minimax:tool_call>"
    closer = "</minimax:tool_call>"
    name_opener, body_closer = "<invoke name=", "</invoke>"
    key_opener, key_closer, key_quote = "<parameter name=", ">", '"'
    value_closer = "</parameter>"
    separator = "\n"
    inner_closers = (value_closer, body_closer)
    marker_tokens = (opener, closer)
    template_markers = (opener, name_opener)
    result_markers = ("<response>", "</response>")

    @classmethod
    def grammar(cls, config: ToolCallConfig) -> list[str]:
        calls = [f"{quoted(cls._head(tool.name))} {cls.body_rule(tool)}" for tool in config.tools.values()]
        return [
            *one_of("call", calls),
            raw_string_rule(cls.value_closer),
            *calls_after_opener(config, cls.opener, rf'"\n" (call "\n")+ {quoted(cls.closer)}'),
        ]

    @classmethod
    def write_call(cls, name: str, arguments: Mapping[str, Any]) -> str:
        return f"{cls.opener}\n{cls._head(name)}{cls.write_body(arguments)}\n{cls.closer}"

    def read_call(self, start: str) -> Reading[None]:
        while (yield from self.reader.expect((self.name_opener,))):
            count = self.count
            yield from self.read_body((yield from self.read_label(">")))
            if self.count == count or self.config.is_single:
                return

    @classmethod
    def _head(cls, name: str) -> str:
        return f'{cls.name_opener}"{name}">'


class MinimaxM2ReasoningParser(ReasoningParser):
    """Under either name the thinking is set apart, and the template shows it again if a client sends it."""

    names = ("minimax_m2", "minimax_m2_append_think")
    opener = "<think>"
    closer = "</think>"
    template_markers = (MinimaxM2ToolParser.opener,)
    padding = "\n"
    gap = "\n\n"
