"""The tool calls of Llama 3.1 and later, which are JSON with or without a tag.

<|python_tag|>{"name": "f", "parameters": {"a": 1}}; {"name": "g", "parameters": {}}

An answer may be JSON too. So an object with no tag is a call only if it begins a line, with no indent, and
its first keys are a tool's name and the arguments. `"type": "function"` may come before them.
"""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ninelives.parsers.base import ToolCallConfig
from ninelives.parsers.json_calls import JsonToolParser
from ninelives.parsers.reader import Reading
from ninelives.parsers.rules import ANY_TEXT, OUTSIDE_CODE, one_of
from ninelives.parsers.values import quoted

_TYPE, _NAME = '"type"', '"name"'
_ARGUMENTS_KEYS = ('"parameters"', '"arguments"')


class Llama3JsonToolParser(JsonToolParser):
    names = ("llama3_json", "llama4_json")
    opener = "<|python_tag|>"
    inner_closers = (";",)
    marker_tokens = (opener,)
    template_markers = ('"parameters": dictionary of argument name and its value',)

    @classmethod
    def grammar(cls, config: ToolCallConfig) -> list[str]:
        """Beside a format, only the tag tells a call from an answer."""
        tag, tools = quoted(cls.opener), list(enumerate(config.tools.values()))
        bodies = [
            quoted(f'{quoted(tool.name)}, "parameters": ') + f' arguments{index} "}}"'
            for index, tool in tools
        ]
        rules = [
            *(f"arguments{index}: {cls.arguments_rule(tool)}" for index, tool in tools),
            *one_of("body", bodies),
            r'call: "{" ("\"type\": \"function\", ")? "\"name\": " body',
            rf'more: (("\n" | "; ") {tag}? call)*',
        ]
        if config.other_content == "text":
            return [*rules, *cls._rules_among_text(config)]
        return [*rules, f"calls: {tag}{'?' if config.other_content == 'nothing' else ''} call more"]

    @classmethod
    def write_call(cls, name: str, arguments: Mapping[str, Any]) -> str:
        return cls.opener + json.dumps({"name": name, "parameters": dict(arguments)}, ensure_ascii=False)

    def call_starts(self) -> tuple[str, ...]:
        return self.opener, "{"

    def read_call(self, start: str) -> Reading[None]:
        reader, code = self.reader, self._code
        if start != self.opener:
            is_call = code.is_at_margin and (yield from self._is_call_ahead(0))
        else:
            if code.is_at_bare_line_start and reader.record == [start]:
                reader.record.clear()  # the model puts the tag before plain code too, which is then text
            is_call = bool((yield from reader.expect(("{",))))
        while is_call:
            count = self.count
            yield from self.read_call_object()
            is_call = self.count > count and not self.config.is_single and (yield from self._find_next_call())

    @classmethod
    def _rules_among_text(cls, config: ToolCallConfig) -> list[str]:
        """The rules for calls amid text, which mirror `_is_call_ahead`.

        An object that is no call is free to the end of its line.
        """
        tag, names = quoted(cls.opener), [quoted(quoted(name)) for name in config.tools]
        bare = [f'HEAD{index} ": " arguments{index} "}}"' for index in range(len(names))]
        return [
            r'KEY: /\s*,\s*"(parameters|arguments)"/',
            *(rf"HEAD{index}: /\s*/ {name} KEY" for index, name in enumerate(names)),
            *one_of("bare", bare),
            rf"NAMES: /\s*/ ({' | '.join(names)})",
            f"OTHER: /(?s:.+)/ & ~(NAMES KEY {ANY_TEXT}) & ~({ANY_TEXT} {tag} {ANY_TEXT})",
            r"other_line[lazy]: OTHER_LINE",
            r"OTHER_LINE: OTHER & /(?s:.*)\n/ & ~(NAMES /\s*(,\s*)?/) & ~/\s*/",
            f"tagged[lazy]: {OUTSIDE_CODE} {tag}",
            rf'untagged[lazy]: ({OUTSIDE_CODE} "\n")? /\{{\s*("type"\s*:\s*"function"\s*,\s*)?"name"\s*:/',
            f"calls: (untagged other_line)* ({ANY_TEXT} | tagged call more | untagged (bare more | OTHER?))",
        ]

    @cached_property
    def _quoted_names(self) -> tuple[str, ...]:
        return tuple(map(quoted, self.config.tools))

    def _is_call_ahead(self, offset: int) -> Reading[bool | None]:
        """Whether a call with no tag goes on after a brace. None if the input ends too soon to tell."""
        following, offset = yield from self.reader.look((_TYPE, _NAME), offset)
        steps = [(":",), self._quoted_names, (",",), _ARGUMENTS_KEYS]
        if following == _TYPE:
            steps = [(":",), ('"function"',), (",",), (_NAME,), *steps]
        for words in steps:
            if following:
                following, offset = yield from self.reader.look(words, offset)
        return None if following == "" else following is not None

    def _find_next_call(self) -> Reading[bool]:
        """Read up to and with its opening brace, if another call follows with no tag."""
        reader = self.reader
        separator, offset = yield from reader.look((";", ","))
        brace, offset = yield from reader.look(("{",), offset if separator else 0)
        if not brace or (separator != ";" and (yield from self._is_call_ahead(offset)) is False):
            return False
        reader.take(offset)
        return True
