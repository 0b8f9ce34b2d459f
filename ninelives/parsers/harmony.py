"""Harmony, the format of gpt-oss: a turn is several messages, each with a header that says what it is.

<|start|>assistant<|channel|>analysis<|message|>Hm.<|end|>
<|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>

This module reads and writes headers and calls. `text/harmony/` follows the messages by their tokens.
"""

import json
import re
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from ninelives.parsers.base import MAX_NAME_CHARS, ReasoningParser, Tool, ToolCallConfig
from ninelives.parsers.input_grammars import quoted_input_rule
from ninelives.parsers.json_calls import JsonToolParser
from ninelives.parsers.reader import Reading
from ninelives.parsers.rules import SPACED, arguments_schema, calls_after_opener, json_rule, one_of
from ninelives.parsers.values import declared_names, quoted

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)

ASSISTANT = f"{START}assistant"
ANALYSIS = f"{ASSISTANT}{CHANNEL}analysis{MESSAGE}"
PREAMBLE = f"{ASSISTANT}{CHANNEL}commentary{MESSAGE}"
FINAL = f"{ASSISTANT}{CHANNEL}final{MESSAGE}"
FUNCTIONS = "functions."

_CALL_OPENER = f"{ASSISTANT}{CHANNEL}commentary to="
_AS_JSON = f" {CONSTRAIN}json{MESSAGE}"
_MARKER = re.compile("|".join(map(re.escape, MARKERS)))
_NAME = re.compile(rf'[^\s\x00-\x1f<>"\\{{(]{{1,{MAX_NAME_CHARS}}}')
_RECIPIENT = re.compile(r"\bto=\s*(?!(?:assistant|user|all)(?![\w.-]))|(?=\bfunctions\.)")
_OTHER_AUTHOR = re.compile(rf"{re.escape(START)}(?:(?:user|system|developer)\b|\S+ to=assistant\b)")
_CHANNEL_NAME = re.compile(r"analysis|comment|final")
_HEADER_WORDS = re.compile(
    rf"(?:{re.escape(START)}(?:assistant)?|{re.escape(CHANNEL)}(?:analysis|commentary|final)?"
    rf"|\s*{re.escape(CONSTRAIN)}(?:json)?|\s*to=[\w.-]*(?: json)?)*+"
)


class Header(NamedTuple):
    channel: str  # analysis, commentary or final; empty if it names none of them
    recipient: str  # the tool that is called, or empty
    is_own: bool  # a model that runs on may write the user's message, or a tool's


def call_header(recipient: str) -> str:
    return f"{_CALL_OPENER}{recipient}{_AS_JSON}"


def read_header(text: str, tools: Container[str]) -> Header:
    """The model repeats, misspells, reorders and leaves out a header's parts, so each is searched for."""
    if _OTHER_AUTHOR.match(text) and not text.startswith(ASSISTANT):
        return Header("", "", is_own=False)
    recipient = ""
    for found in _RECIPIENT.finditer(text):
        if recipient := _tool_name(_MARKER.split(text[found.end() :], maxsplit=1)[0], tools):
            break
    else:  # a tool's name may stand in the channel's place
        words = (word for part in text.split(CHANNEL)[1:] for word in _NAME.findall(part)[:1])
        recipient = next((word for word in words if word in tools and not _CHANNEL_NAME.match(word)), "")
    channel = "".join(_CHANNEL_NAME.findall(text)[-1:])
    return Header("commentary" if channel == "comment" else channel, recipient, is_own=True)


def split_unended_header(text: str) -> tuple[str, str]:
    """A header that the model ran on from with no marker, as the header and the start of the message."""
    end = found.end() if (found := _HEADER_WORDS.match(text)) else 0
    return text[:end], _MARKER.sub("", text[end:])


def _tool_name(text: str, tools: Container[str]) -> str:
    """A declared name may hold spaces, or have the header's next word stuck to it."""
    bare = text.removeprefix(FUNCTIONS)
    word = found[0].rstrip(".,:;?!") if (found := _NAME.match(bare)) else ""
    phrases = (bare.removesuffix(" "), bare.removesuffix(" json"))
    words = (word, word.removeprefix(FUNCTIONS), word.removesuffix("json"), word.removesuffix("commentary"))
    return next((name for name in (*phrases, *words) if name in tools), word)


class HarmonyToolParser(JsonToolParser):
    names = ("openai",)
    opener = _CALL_OPENER
    closer = CALL
    marker_tokens = MARKERS
    template_markers = (START, CHANNEL, MESSAGE)

    @classmethod
    def grammar(cls, config: ToolCallConfig) -> list[str]:
        """Beside calls, a format stands behind its header, so that no answer can pass for a call."""
        closer = quoted(cls.closer)
        rest = f"body ({closer} {quoted(cls.opener)} body)* {closer}?"
        *rules, calls = calls_after_opener(config, cls.opener, rest)
        if config.other_content == "format":
            calls += f" | {quoted(FINAL)} @format"
        return [*one_of("body", [cls.call_rule(tool) for tool in config.tools.values()]), *rules, calls]

    @classmethod
    def call_rule(cls, tool: Tool) -> str:
        head = quoted(f"{FUNCTIONS}{tool.name}{_AS_JSON}")
        if tool.input_grammar:
            return rf'{head} "{{\"input\":" " "? {quoted_input_rule(tool.input_grammar)} "}}"'
        return f"{head} {json_rule(arguments_schema(tool), SPACED | {'lenient': not tool.strict})}"

    @classmethod
    def write_call(cls, name: str, arguments: Mapping[str, Any]) -> str:
        return cls.write_message_to(FUNCTIONS + name, arguments)

    @classmethod
    def write_message_to(cls, recipient: str, arguments: Mapping[str, Any]) -> str:
        return f"{call_header(recipient)}{json.dumps(dict(arguments), ensure_ascii=False)}{cls.closer}"

    def read_call(self, start: str) -> Reading[None]:
        reader, parts = self.reader, [start]
        if not (yield from reader.until((MESSAGE,), parts.append)):
            return
        if not self.may_call(name := read_header("".join(parts), self.config.tools).recipient):
            return
        self.begin_call(name)
        tool = self.config.tools.get(name)
        parameters = (tool and tool.parameters) or {}
        if (yield from reader.skip_space()) == "{":
            yield from self.read_json(self.emit_arguments, None if self.config.is_enforced else parameters)
        elif (yield from reader.look((self.closer,)))[0] is None:
            yield from self._read_plain_input(declared_names(parameters))
        elif self.is_whole or reader.unread.startswith(self.closer):
            self.emit_arguments("{}")

    def _read_plain_input(self, names: set[str]) -> Reading[None]:
        """Code or a patch comes with no JSON around it. It becomes the tool's one argument, or `input`."""
        self.emit_arguments(f'{{{quoted(min(names) if len(names) == 1 else "input")}: "')
        closer = yield from self.reader.until(
            (self.closer,), lambda text: self.emit_arguments(quoted(text)[1:-1])
        )
        if closer or self.is_whole:
            self.emit_arguments('"}')
        if closer:
            self.reader.put_back(closer)


class HarmonyReasoningParser(ReasoningParser):
    """The thinking is the channel `analysis`. Its markers are those of every message, so no id tells it."""

    names = ("openai_gptoss",)
    opener = CHANNEL
    closer = END

    @classmethod
    def write_reasoning(cls, reasoning: str, *, is_open: bool = False) -> str:
        return f"{ANALYSIS}{reasoning}{'' if is_open else END}"
