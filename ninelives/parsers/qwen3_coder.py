r"""The tool calls of Qwen3-Coder and Qwen3.5, whose values are untyped text. It reads Hermes' JSON too.

<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>
"""

import re
from collections.abc import Mapping
from typing import Any

from ninelives.parsers.base import MAX_NAME_CHARS, NAME, Tool, ToolCallConfig
from ninelives.parsers.hermes import HermesToolParser
from ninelives.parsers.input_grammars import raw_input_rule
from ninelives.parsers.reader import Reading, Sink
from ninelives.parsers.rules import arguments_schema, is_closed_object, raw_string_rule, raw_value_rule
from ninelives.parsers.values import ValueWriter, declared_names, parameter_kind, quoted, untyped_texts

FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"

_VALUE_END = f"\n{PARAMETER_END}"
_NEXT_TAGS = (PARAMETER, FUNCTION_END, HermesToolParser.closer)
_VALUE_MARKERS = (_VALUE_END, PARAMETER_END, FUNCTION, *(f"\n{tag}" for tag in _NEXT_TAGS))
_MARKUP = re.compile("|".join(map(re.escape, (FUNCTION, PARAMETER_END, *_NEXT_TAGS))))
_LABEL, _MAX_LABEL_CHARS = re.compile(r"[^>\n]*[>\n]"), MAX_NAME_CHARS + 1


class Qwen3CoderToolParser(HermesToolParser):
    names = ("qwen3_coder", "qwen3_xml")
    inner_closers = (PARAMETER_END, FUNCTION_END)
    template_markers = (HermesToolParser.opener, FUNCTION, PARAMETER)

    @classmethod
    def grammar(cls, config: ToolCallConfig) -> list[str]:
        return [*super().grammar(config), raw_string_rule(_VALUE_END)]

    @classmethod
    def call_rule(cls, tool: Tool) -> str:
        """A list of parameters where that can hold the schema, and otherwise JSON."""
        if tool.input_grammar:
            head, end = quoted(f"{FUNCTION}{tool.name}>\n{PARAMETER}input>\n"), quoted(f"\n{FUNCTION_END}")
            return f"{head} {raw_input_rule(tool.input_grammar, _VALUE_END)} {end}"
        schema = arguments_schema(tool)
        if is_closed_object(schema):
            parameters = [_parameter_rule(tool, name, schema) for name in schema["properties"]]
            if None not in parameters:
                head = quoted(f"{FUNCTION}{tool.name}>\n")
                return " ".join([head, *filter(None, parameters), quoted(FUNCTION_END)])
        return super().call_rule(tool)

    @classmethod
    def write_call(cls, name: str, arguments: Mapping[str, Any]) -> str:
        """Write a call. It is JSON if a key or a value holds this format's markup, which has no escape."""
        texts = untyped_texts(arguments)
        if not all(NAME.fullmatch(key) and not _MARKUP.search(text) for key, text in texts.items()):
            return super().write_call(name, arguments)
        parameters = "".join(f"{PARAMETER}{key}>\n{text}{_VALUE_END}\n" for key, text in texts.items())
        return f"{cls.opener}\n{FUNCTION}{name}>\n{parameters}{FUNCTION_END}\n{cls.closer}"

    def call_starts(self) -> tuple[str, ...]:
        """Without a grammar, a model may forget the opener."""
        return (self.opener,) if self.config.is_enforced else (self.opener, FUNCTION)

    def read_call(self, start: str) -> Reading[None]:
        if start == FUNCTION:
            yield from self._read_function(has_opener=False)
            return
        yield from self.skip_openers()
        found, end = yield from self.reader.look((FUNCTION,))
        if found is None:
            yield from super().read_call(start)
            return
        self.reader.take(end)
        yield from self._read_function(has_opener=True)

    def _read_function(self, *, has_opener: bool) -> Reading[None]:
        reader, name = self.reader, (yield from self._read_label())
        tool = self.config.tools.get(name)
        if not self.may_call(name) or not (has_opener or tool):
            return
        following, _ = yield from reader.look(_NEXT_TAGS)
        if following is None or not (following or has_opener):
            return  # a sentence names the tag
        self.begin_call(name)
        self.emit_arguments("{")
        parameters = (tool and tool.parameters) or {}
        awaited = declared_names(parameters) if tool else None
        separator = ""
        while (marker := (yield from reader.until(_NEXT_TAGS))) == PARAMETER:
            if key := (yield from self._read_label()):
                self.emit_arguments(f"{separator}{quoted(key)}: ")
                writer = ValueWriter(parameter_kind(parameters, key), self.emit_arguments)
                separator, awaited = ", ", awaited and awaited - {key}
                if (yield from self._read_value(writer.push, awaited, has_opener)) or self.is_whole:
                    writer.close()
        if marker or self.is_whole:
            self.emit_arguments("}")
        if marker == self.closer:
            reader.put_back(marker)

    def _read_label(self) -> Reading[str]:
        parts: list[str] = []
        marker = yield from self.reader.until((">", "\n"), parts.append)
        return "".join(parts) if marker == ">" else ""

    def _read_value(self, sink: Sink, awaited: set[str] | None, has_opener: bool) -> Reading[bool]:
        """Read up to the tag that ends a value, and say whether one did. Any other tag is part of it."""
        reader = self.reader
        yield from reader.accept("\n")
        depth = 0  # of the calls that the value quotes
        markers = (_VALUE_END,) if self.config.is_enforced else _VALUE_MARKERS
        while marker := (yield from reader.until(markers, sink)):
            tag = marker.lstrip()
            if tag == FUNCTION:
                label = yield from reader.look_for(_LABEL, _MAX_LABEL_CHARS)
                depth += bool(label and (yield from reader.look(_NEXT_TAGS, len(label)))[0])
                sink(marker)
                continue
            if depth:
                is_end = tag == PARAMETER_END and (
                    yield from self.is_only_followed_by(FUNCTION_END, self.closer)
                )
            else:
                is_end = yield from self._ends_value(tag, awaited, has_opener)
            if is_end:
                if tag != PARAMETER_END:
                    reader.put_back(marker)
                return True
            if tag == FUNCTION_END and depth:
                depth -= 1
                following, end = yield from reader.look((self.closer,))
                marker += reader.take(end) if following else ""
            sink(marker)
        return False

    def _ends_value(self, tag: str, awaited: set[str] | None, has_opener: bool) -> Reading[bool]:
        """Whether the call's own markup follows the tag. A model may forget any of its closing tags."""
        reader, offset = self.reader, 0
        if tag == PARAMETER:
            label = yield from reader.look_for(_LABEL, _MAX_LABEL_CHARS)
            return label.endswith(">") and (awaited is None or label[:-1] in awaited)
        if tag == PARAMETER_END:
            following, offset = yield from reader.look(_NEXT_TAGS)
            if following != FUNCTION_END or not has_opener:
                return following is not None
        elif tag == self.closer:
            following, offset = yield from reader.look((self.opener,))
            if following:
                following, _ = yield from reader.look((FUNCTION,), offset)
            return following is not None
        following, _ = yield from reader.look((self.closer, self.opener, FUNCTION), offset)
        return following is not None


def _parameter_rule(tool: Tool, name: str, parameters: Mapping[str, Any]) -> str | None:
    """The rule for one parameter, or None if unquoted text cannot be held to its schema."""
    if (value := raw_value_rule(tool, name, parameters, _VALUE_END, _MARKUP)) is None:
        return None
    head = quoted(f"{PARAMETER}{name}>\n")
    return rf'({head} {value} "\n")' + ("" if name in parameters["required"] else "?")
