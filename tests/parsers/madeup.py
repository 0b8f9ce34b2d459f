"""Parsers that share no marker with Qwen's, and whose calls have no closer: `«call»f={"a": 1}`."""

import json

from ninelives.parsers.base import NAME, ReasoningParser
from ninelives.parsers.json_calls import JsonToolParser
from ninelives.parsers.rules import arguments_schema, arguments_style, calls_after_opener, json_rule, one_of
from ninelives.parsers.values import quoted


class MadeUpToolParser(JsonToolParser):
    names = ("madeup",)
    opener = "«call»"
    marker_tokens = (opener,)

    @classmethod
    def grammar(cls, config):
        bodies = [
            f"{quoted(tool.name + '=')} {json_rule(arguments_schema(tool), arguments_style(tool))}"
            for tool in config.tools.values()
        ]
        rest = f"body ({quoted(cls.opener)} body)*"
        return [*one_of("body", bodies), *calls_after_opener(config, cls.opener, rest)]

    @classmethod
    def write_call(cls, name, arguments):
        return f"{cls.opener}{name}={json.dumps(arguments, ensure_ascii=False)}"

    def read_call(self, start):
        parts = []
        if (yield from self.reader.until(("=",), parts.append)) and NAME.fullmatch(name := "".join(parts)):
            self.begin_call(name)
            yield from self.read_json(self.emit_arguments)


class MadeUpReasoningParser(ReasoningParser):
    names = ("madeup",)
    opener = "«muse»"
    closer = "«speak»"
    gap = "--"
