"""The base of the formats that put each argument's key, and its value as untyped text, between tags.

Where tags cannot hold the arguments, a JSON object stands in the place of them all.
"""

import json
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from ninelives.parsers.base import MAX_NAME_CHARS, NAME, Tool
from ninelives.parsers.input_grammars import raw_input_rule
from ninelives.parsers.json_calls import JsonToolParser
from ninelives.parsers.reader import Reading, Sink
from ninelives.parsers.rules import arguments_schema, is_closed_object, raw_value_rule
from ninelives.parsers.values import ValueWriter, declared_names, parameter_kind, quoted, untyped_texts

_MAX_LABEL_CHARS = MAX_NAME_CHARS + 32  # a name or a key, with the markup that ends it
_UP_TO_A_TAG = re.compile(r"[^<\s]*[<\s]")


class TaggedToolParser(JsonToolParser):
    """A subclass reads a call up to the end of its name, and then hands over to `read_body`.

    Its grammar must have `raw_string_rule(value_closer)`. Every tag begins with an angle bracket.
    """

    name_opener: ClassVar[str]  # these two are `opener` and `closer`, unless those hold several calls
    body_closer: ClassVar[str]
    key_opener: ClassVar[str]
    key_closer: ClassVar[str]
    key_quote: ClassVar[str] = ""
    value_opener: ClassVar[str] = ""
    value_closer: ClassVar[str]
    separator: ClassVar[str]  # what the model writes between two tags; a grammar allows a line break

    @classmethod
    def body_rule(cls, tool: Tool) -> str:
        """The Lark expression for all that follows a call's name."""
        gap, end = r'"\n"?', quoted(cls.body_closer)
        values: dict[str, str | None] | None = None
        required = ["input"]
        if tool.input_grammar:
            values = {"input": raw_input_rule(tool.input_grammar, cls.value_closer)}
        elif is_closed_object(schema := arguments_schema(tool)):
            required, markup = schema["required"], cls._markup()
            values = {
                key: raw_value_rule(tool, key, schema, cls.value_closer, markup)
                for key in schema["properties"]
            }
        if values is None or None in values.values():
            return f"{gap} {cls.arguments_rule(tool)} {gap} {end}"
        opening = f"{gap} {quoted(cls.value_opener)}" if cls.value_opener else ""
        parameters = (
            f"({quoted(cls._write_key(key))} {opening} {value} {gap}){'' if key in required else '?'}"
            for key, value in values.items()
        )
        return " ".join([gap, *parameters, end])

    @classmethod
    def write_body(cls, arguments: Mapping[str, Any]) -> str:
        """Write the arguments.

        They are JSON if a key or a value holds this format's markup, which has no escape.
        """
        texts = untyped_texts(arguments)
        opening, markup = cls.separator + cls.value_opener if cls.value_opener else "", cls._markup()
        if all(NAME.fullmatch(key) and not markup.search(text) for key, text in texts.items()):
            lines = [f"{cls._write_key(key)}{opening}{text}{cls.value_closer}" for key, text in texts.items()]
        else:
            lines = [json.dumps(dict(arguments), ensure_ascii=False)]
        return cls.separator.join(["", *lines, cls.body_closer])

    def read_body(self, name: str) -> Reading[None]:
        """No call begins unless its own markup follows the name. The call's closer is left unread."""
        reader, tags = self.reader, (self.key_opener, self.body_closer, self.closer)
        if not self.may_call(name) or not (following := (yield from reader.expect((*tags, "{")))):
            return
        reader.put_back(following)
        self.begin_call(name)
        if following == "{":
            yield from self.read_json_arguments(name)
            marker = yield from reader.expect(tags[1:])
        else:
            marker = yield from self._read_parameters(self.config.tools.get(name), tags)
        if marker == self.closer:
            reader.put_back(marker)

    def read_label(self, end: str) -> Reading[str]:
        """Read a key or a name, and `end`. It is empty if its line has no such end."""
        parts: list[str] = []
        marker = yield from self.reader.until((end, "\n"), parts.append)
        return self._unquoted("".join(parts)) if marker == end else ""

    @classmethod
    def _write_key(cls, key: str) -> str:
        return f"{cls.key_opener}{cls.key_quote}{key}{cls.key_quote}{cls.key_closer}"

    @classmethod
    def _markup(cls) -> re.Pattern[str]:
        tags = (cls.name_opener, cls.body_closer, cls.key_opener, cls.value_opener, cls.value_closer)
        return re.compile("|".join(map(re.escape, filter(None, tags))))

    def _unquoted(self, label: str) -> str:
        bare = label.strip()
        is_quoted = self.key_quote and bare[:1] in ('"', "'") and bare[1:][-1:] == bare[0]
        return bare[1:-1] if is_quoted else label

    def _read_parameters(self, tool: Tool | None, tags: tuple[str, ...]) -> Reading[str]:
        """Read a call's parameters, and return the tag that ends them."""
        reader, parameters = self.reader, (tool and tool.parameters) or {}
        awaited, comma = declared_names(parameters), ""
        self.emit_arguments("{")
        while (marker := (yield from reader.until(tags))) == self.key_opener:
            if not (key := (yield from self.read_label(self.key_closer))):
                continue
            self.emit_arguments(f"{comma}{quoted(key)}: ")
            comma, kind = ", ", parameter_kind(parameters, key)
            awaited.discard(key)
            if self.value_opener:
                yield from reader.expect((self.value_opener,))
            writer = ValueWriter(kind, self.emit_arguments)
            is_json = self.config.is_enforced and "string" not in kind.types
            if is_json and (yield from reader.peek()) in ("[", "{"):
                yield from self.read_json(writer.push)  # the grammar lets its strings hold any tag
            if (yield from self._read_value(writer.push, awaited)) or self.is_whole:
                writer.close()
        if marker or self.is_whole:
            self.emit_arguments("}")
        return marker

    def _read_value(self, sink: Sink, awaited: set[str]) -> Reading[bool]:
        """Read up to the tag that ends a value, and say whether one did. Any other tag is part of it."""
        reader, opener = self.reader, self.value_opener or self.key_opener
        if self.config.is_enforced:
            return bool((yield from reader.until((self.value_closer,), sink)))
        calls = values = 0  # that the value quotes, and has not closed
        tags = (self.value_closer, self.name_opener, opener, self.body_closer)
        markers = (*tags, f"\n{self.key_opener}", f"\n{self.body_closer}")
        closers = dict.fromkeys((self.body_closer, self.closer))  # in some formats they are one tag
        while marker := (yield from reader.until(markers, sink)):
            tag = marker.lstrip()
            if tag == self.name_opener:
                label = yield from reader.look_for(_UP_TO_A_TAG, _MAX_LABEL_CHARS)
                following, _ = yield from reader.look((self.key_opener, self.body_closer), len(label[:-1]))
                calls += bool(label and following)
            elif marker != opener:
                if calls:
                    is_end = tag == self.value_closer and (yield from self.is_only_followed_by(*closers))
                else:
                    is_end = yield from self._ends_value(tag, awaited, values > 0)
                if is_end:
                    if tag != self.value_closer:
                        reader.put_back(marker)
                    return True
            values = max(0, values + (tag == opener) - (tag == self.value_closer))
            calls = max(0, calls - (tag == self.body_closer))
            sink(marker)
        return False

    def _ends_value(self, tag: str, awaited: set[str], is_in_quote: bool) -> Reading[bool]:
        """Whether the call's own markup follows the tag. A model may forget to close a value."""
        reader, offset = self.reader, 0
        following: str | None = tag
        if tag == self.value_closer:
            following, offset = yield from reader.look((self.key_opener, self.body_closer, self.closer))
            if following == self.key_opener and not is_in_quote:
                return True
            if following not in (self.key_opener, self.body_closer) or following == self.closer:
                return following is not None
        if following == self.body_closer:
            following, _ = yield from reader.look((self.closer, self.name_opener), offset)
            return following is not None
        pattern = re.compile(rf"[^\n]*?(?:{re.escape(self.key_closer)}|\n)")
        label = yield from reader.look_for(pattern, _MAX_LABEL_CHARS, offset)
        return self._unquoted(label.removesuffix(self.key_closer)) in awaited
