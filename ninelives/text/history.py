"""Brings the conversations that clients send into the shape that chat templates take.

Appending to a conversation never changes how its answered turns come out, so the prefix cache keeps them.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import groupby, takewhile
from typing import Any

import msgspec

from ninelives.errors import InvalidRequest, TooLarge
from ninelives.text.media_marks import MediaMark

MAX_MESSAGES = 10_000
MAX_PARSED_CHARS = 1 << 20  # of one tool call's arguments; parsing holds the GIL
MAX_PARSED_DEPTH = 64
MAX_PARSED_MARKS = 1 << 20  # brackets and commas in the arguments of all calls; each may make an object

Message = dict[str, Any]
"""Its content is a list of texts, among which are the marks of its images and videos."""

ROLES = ("system", "user", "assistant", "tool")
REASONING_NAMES = ("reasoning_content", "reasoning")

_OTHER_ROLE_NAMES = {"developer": "system", "function": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_THINKING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_MEDIA = ("image", "audio", "video", "file", "document")  # each is in the types of its parts


def read_messages(messages: object) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise InvalidRequest(f"messages must be a list of 1 to {MAX_MESSAGES} messages.", "messages")
    if len(messages) > MAX_MESSAGES:
        raise TooLarge(f"messages has {len(messages)} messages; the limit is {MAX_MESSAGES}.", "messages")
    read = [_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    _parse_arguments([call["function"] for message in read for call in message.get("tool_calls", ())])
    return list(_with_results_in_order(read))


def leading_system(messages: list[Message]) -> list[Message]:
    return list(takewhile(lambda message: message["role"] == "system", messages))


def with_one_system(messages: list[Message]) -> list[Message]:
    """Merge the leading system messages, and fold each later one into the user's or tool's turn beside it.

    Moving it to the front would change the whole prompt. As a user's turn of its own, it would end a tool
    loop, and the template would drop that loop's reasoning.
    """
    leading = leading_system(messages)
    texts = [text for message in leading for text in message["content"]]
    folded = [leading[0] | {"content": texts}] if leading else []
    waiting: list[str] = []
    for message in messages[len(leading) :]:
        if message["role"] == "system":
            target = waiting if folded[-1]["role"] == "assistant" else folded[-1]["content"]
            target += message["content"]
            continue
        if waiting and message["role"] == "assistant":
            folded.append({"role": "user", "content": waiting})
            waiting = []
        folded.append(message | {"content": waiting + message["content"]})
        waiting = []
    return [*folded, {"role": "user", "content": waiting}] if waiting else folded


def with_a_user(messages: list[Message]) -> list[Message]:
    if any(message["role"] == "user" for message in messages):
        return messages
    leading = leading_system(messages)
    return [*leading, {"role": "user", "content": []}, *messages[len(leading) :]]


def with_system_text(messages: list[Message], text: str) -> list[Message]:
    """Add a paragraph to the system turn, or else make one of it."""
    if not leading_system(messages):
        return [{"role": "system", "content": [text]}, *messages]
    first, *rest = messages
    return [first | {"content": [*first["content"], f"\n{text}"]}, *rest]


def without_system(messages: list[Message]) -> list[Message]:
    """Put the leading system messages at the start of the user's first turn."""
    leading = leading_system(messages)
    texts, rest = [text for message in leading for text in message["content"]], messages[len(leading) :]
    if not texts:
        return rest
    if rest and rest[0]["role"] == "user":
        return [rest[0] | {"content": [*texts, "", *rest[0]["content"]]}, *rest[1:]]
    return [{"role": "user", "content": texts}, *rest]


def with_results_from_the_user(messages: list[Message], write: Callable[[str], str]) -> list[Message]:
    """Move tool results into user turns.

    They share one with the user's text beside them, as turns may have to alternate.
    """
    turns: list[Message] = []
    for _, group in groupby(messages, lambda message: message["role"] in ("user", "tool")):
        run = list(group)
        if all(message["role"] != "tool" for message in run):
            turns += run
            continue
        texts = (
            write("\n".join(one["content"])) if one["role"] == "tool" else "\n".join(one["content"])
            for one in run
        )
        turns.append({"role": "user", "content": ["\n".join(texts)]})
    return turns


def _message(message: object, where: str) -> Message:
    if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str):
        raise InvalidRequest(f"{where} must be an object with a role.", "messages")
    content, calls = message.get("content"), message.get("tool_calls")
    if not isinstance(content, str | list | None):
        raise InvalidRequest(f"{where}.content must be text or a list of text parts.", "messages")
    if not isinstance(calls, list | None):
        raise InvalidRequest(f"{where}.tool_calls must be a list.", "messages")
    if not calls and (function := message.get("function_call")):  # the form before `tool_calls`
        calls = [{"type": "function", "function": function}]
    if not content and isinstance(refusal := message.get("refusal"), str):
        content = refusal
    read = {key: value for key, value in message.items() if key not in ("tool_calls", *REASONING_NAMES)}
    read["role"] = role = _OTHER_ROLE_NAMES.get(role, role)
    read["content"], thoughts = [], []
    for index, part in enumerate([content] if isinstance(content, str) else content or []):
        place = f"{where}.content[{index}]"
        if role == "assistant" and isinstance(part, Mapping) and part.get("type") in _THINKING_PARTS:
            thoughts.append(_thinking_of(part, place))
        else:
            read["content"].append(_text_of(part, place, is_result=role == "tool"))
    if calls:
        read["tool_calls"] = [_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)]
    for reasoning in (*map(message.get, REASONING_NAMES), "\n".join(filter(None, thoughts))):
        if isinstance(reasoning, str) and reasoning:
            return read | dict.fromkeys(REASONING_NAMES, reasoning)
    return read


def _call(call: object, where: str) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not (
        isinstance(call, Mapping) and isinstance(function, Mapping) and isinstance(function.get("name"), str)
    ):
        raise InvalidRequest(f"{where} must be an object with a function that has a name.", "messages")
    return {**call, "function": {**function, "arguments": function.get("arguments") or {}}}


def _parse_arguments(functions: list[dict[str, Any]]) -> None:
    """Clients send a call's arguments as JSON text, sometimes broken. Qwen3.5's template needs a mapping."""
    marks = 0
    for function in functions:
        arguments = function["arguments"]
        if isinstance(arguments, str) and len(arguments) <= MAX_PARSED_CHARS:
            if (marks := marks + sum(map(arguments.count, "[{,"))) > MAX_PARSED_MARKS:
                raise TooLarge(
                    f"The tool calls in messages have more than {MAX_PARSED_MARKS} brackets and commas.",
                    "messages",
                )
            with suppress(ValueError, RecursionError):
                parsed = json.loads(arguments, strict=False)
                msgspec.json.encode(parsed)  # a model may write half of a surrogate pair, which is not text
                arguments = arguments if _is_too_deep(parsed) else parsed
        if not isinstance(arguments, Mapping):
            arguments = {} if arguments is None else {"arguments": arguments}
        function["arguments"] = arguments


def _is_too_deep(value: object) -> bool:
    """Whether arguments are nested too deeply.

    A template that indents JSON multiplies its size by its depth.
    """
    level = [value]
    for _ in range(MAX_PARSED_DEPTH):
        members = (
            one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)
        )
        if not (level := [inner for own in members for inner in own]):
            return False
    return True


def _text_of(part: object, where: str, *, is_result: bool = False) -> str:
    """The text of one part.

    An agent cannot take back what a tool returned, so in a result a note replaces media that the model cannot
    read.
    """
    if isinstance(part, str | MediaMark):
        return str(part)
    kind = part.get("type") if isinstance(part, Mapping) else None
    if isinstance(part, Mapping) and isinstance(kind, str):
        medium = next((one for one in _MEDIA if one in kind), None)
        if is_result and medium:
            return f"[The tool's {medium} is left out, because this model cannot read it.]"
        if kind not in _TEXT_PARTS:
            reason = f"this model reads no {medium} input" if medium else "that is not supported"
            raise InvalidRequest(f"{where} has type {kind!r:.40}, but {reason}.", "messages")
        if isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
            return text
    raise InvalidRequest(f"{where} must be an object with a type and a text.", "messages")


def _thinking_of(part: Mapping[str, Any], where: str) -> str:
    """The text of a thinking part.

    Clients name it after the part's type or call it `text`, and Mistral's is a list of parts.
    """
    thinking = part.get(part["type"]) or part.get("text") or ""
    return "\n".join(_text_of(one, where) for one in (thinking if isinstance(thinking, list) else [thinking]))


def _with_results_in_order(messages: list[Message]) -> Iterator[Message]:
    """Sort tool results into the order of their calls, since templates leave out the ids."""
    places: dict[str, int] = {}
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        ids = [message.get("tool_call_id") for message in run]
        if not is_result:
            ids = [call.get("id") for call in run[-1].get("tool_calls", ())]
            places = {one: place for place, one in enumerate(ids) if isinstance(one, str)}
        elif all(isinstance(one, str) and one in places for one in ids):
            run.sort(key=lambda message: places[message["tool_call_id"]])
        yield from run
