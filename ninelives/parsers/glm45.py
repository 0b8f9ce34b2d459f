r"""The tool calls and the thinking of GLM-4.5 and later. From GLM-4.7 on, no line breaks part the tags.

<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from ninelives.parsers.base import ReasoningParser, ToolCallConfig
from ninelives.parsers.reader import Reading
from ninelives.parsers.rules import calls_after_opener, one_of, raw_string_rule
from ninelives.parsers.tagged_calls import TaggedToolParser
from ninelives.parsers.values import quoted


class Glm45ToolParser(TaggedToolParser):
    """This parser and `Glm47ToolParser` read and allow both forms, and differ in the one that they write."""

    names: ClassVar[tuple[str, ...]] = ("glm45",)
    opener = name_opener = "<tool_call>"
    closer = body_closer = "</tool_call>"
    key_opener, key_closer = "<arg_key>", "</arg_key>"
    value_opener, value_closer = "<arg_value>", "</arg_value>"
    separator = "\n"
    inner_closers = (value_closer,)
    marker_tokens = (opener, closer, key_opener, key_closer, value_opener, value_closer)
    template_markers: ClassVar[tuple[str, ...]] = (opener, key_opener, value_opener)
    result_markers = ("<tool_response>", "</tool_response>")

    @classmethod
    def grammar(cls, config: ToolCallConfig) -> list[str]:
        calls = [f"{quoted(tool.name)} {cls.body_rule(tool)}" for tool in config.tools.values()]
        return [
            *one_of("call", calls),
            raw_string_rule(cls.value_closer),
            rf'more: ("\n"? {quoted(cls.opener)} call)*',
            *calls_after_opener(config, cls.opener, "call more"),
        ]

    @classmethod
    def write_call(cls, name: str, arguments: Mapping[str, Any]) -> str:
        return f"{cls.opener}{name}{cls.write_body(arguments)}"

    def read_call(self, start: str) -> Reading[None]:
        yield from self.read_body((yield from self.read_name(("\n", "{", self.key_opener, self.closer))))


class Glm47ToolParser(Glm45ToolParser):
    names = ("glm47",)
    separator = ""
    template_markers = (*Glm45ToolParser.template_markers, "</arg_key><arg_value>")


class Glm45ReasoningParser(ReasoningParser):
    names = ("glm45", "glm47")
    opener = "<think>"
    closer = "</think>"
    template_markers = ("<|assistant|>", Glm45ToolParser.key_opener)
    lead = "\n"
