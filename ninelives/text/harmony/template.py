"""Writes a conversation in Harmony.

The model's chat template writes the system message. It cannot write the rest: it keeps one call of a turn,
skips late system messages, refuses text beside reasoning, and fails on many schemas.
"""

import json
import secrets
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ninelives.config.settings import EngineSettings
from ninelives.errors import InvalidRequest, StartupError
from ninelives.parsers.base import MAX_NAME_CHARS
from ninelives.parsers.harmony import (
    ASSISTANT,
    CHANNEL,
    END,
    FINAL,
    FUNCTIONS,
    MESSAGE,
    PREAMBLE,
    START,
    HarmonyReasoningParser,
    HarmonyToolParser,
)
from ninelives.text.chat import check_prefill
from ninelives.text.harmony.typescript import write_namespace
from ninelives.text.history import ROLES, Message, leading_system
from ninelives.text.rendering import Renderer, TemplateContext
from ninelives.text.template_features import with_a_known_effort
from ninelives.text.tools import read_tools

EFFORTS = ("low", "medium", "high")
MAX_AUTHOR_CHARS = len(FUNCTIONS) + MAX_NAME_CHARS  # any number of results may repeat one call's name
NO_THINKING = HarmonyReasoningParser.write_reasoning("")

_ANY_TOOL = {"type": "function", "function": {"name": "f", "description": "A.", "parameters": {}}}


class HarmonyTemplate:
    """`apply` is transformers' `apply_chat_template`, and `source` the template's text."""

    shows_format = True

    def __init__(self, apply: Callable[..., object], source: str, settings: EngineSettings) -> None:
        self.source = source
        self._defaults = settings.default_chat_template_kwargs or {}
        self._renderer = Renderer(apply, self._defaults)
        try:
            self._system_message(TemplateContext(self._defaults))
        except InvalidRequest as error:
            raise StartupError(f"{error} Set --chat-template to gpt-oss's own.") from None

    def render(
        self,
        messages: list[Message],
        context: TemplateContext,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        """Raises InvalidRequest."""
        self._renderer.check_variables(context.variables)
        if strays := {message["role"] for message in messages}.difference(ROLES):
            raise InvalidRequest(
                f"messages has the role {min(strays)!r:.40}, which Harmony lacks; "
                f"use one of {', '.join(ROLES)}.",
                "messages",
            )
        if continue_final_message:
            check_prefill(messages[-1], add_generation_prompt)
        context = context._replace(variables={**self._defaults, **context.variables})
        leading, declared = leading_system(messages), read_tools(context.tools)
        try:
            turns = _Turns(declared).write(messages[len(leading) :], is_continued=continue_final_message)
            parts = [self._system_message(context), _developer_message(leading, context), *turns]
        except InvalidRequest:
            raise
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"messages or tools are not JSON: {error!s:.200}.", "messages") from None
        text = "".join(parts)
        if continue_final_message:
            return text.removesuffix(END)
        if not add_generation_prompt:
            return text
        if _is_thinking(context.variables):
            return text + ASSISTANT
        return text + (NO_THINKING + ASSISTANT if declared else FINAL)

    def _system_message(self, context: TemplateContext) -> str:
        """All that the template writes before the developer's message."""
        variables = context.variables
        if not _is_thinking(variables) or variables.get("reasoning_effort") == "none":
            variables = {**variables, "reasoning_effort": EFFORTS[0]}
        own = TemplateContext(with_a_known_effort(variables, EFFORTS), [_ANY_TOOL] if context.tools else ())
        mark = secrets.token_hex(8)
        sample = [{"role": "system", "content": [mark]}, {"role": "user", "content": ["a"]}]
        try:
            before, found, _ = self._renderer.render(sample, own, as_parts=False).partition(mark)
        except Exception as error:
            raise InvalidRequest(
                f"The chat template cannot write the system message: {error!s:.300}.", "chat_template_kwargs"
            ) from None
        system = before.rpartition(START)[0].rstrip()
        if not found or not system.endswith(END):
            raise InvalidRequest(
                "The chat template writes no system message before the developer's, as Harmony needs.",
                "chat_template_kwargs",
            )
        return system


def _is_thinking(variables: Mapping[str, Any]) -> bool:
    return variables.get("enable_thinking", variables.get("reasoning_effort") != "none") is not False


def _said(role: str, text: str) -> str:
    return f"{START}{role}{MESSAGE}{text}{END}"


def _text(message: Message) -> str:
    return "\n".join(message["content"])


def _reasoning(message: Message) -> str:
    """gpt-oss's template calls it `thinking`."""
    reasoning = message.get("reasoning") or message.get("thinking")
    return reasoning if isinstance(reasoning, str) else ""


def _developer_message(leading: list[Message], context: TemplateContext) -> str:
    schema = context.answer_schema
    if schema is not None and not isinstance(schema, str):
        schema = json.dumps(schema, ensure_ascii=False, separators=(",", ":"))
    functions = {tool["function"]["name"]: tool["function"] for tool in context.tools}
    sections = {
        "Instructions": "\n\n".join(filter(None, map(_text, leading))),
        "Documents": "\n".join(json.dumps(document, ensure_ascii=False) for document in context.documents),
        "Tools": functions and write_namespace(list(functions.values())),
        "Response Formats": schema and f"## response\n\n{schema}",
    }
    text = "\n\n".join(f"# {title}\n\n{section}" for title, section in sections.items() if section)
    return text and _said("developer", text)


class _Turns:
    """The model makes one call at a time, so each call of a turn is written just before its own result."""

    def __init__(self, declared: Mapping[str, object]) -> None:
        self._declared = declared
        self._unwritten: deque[dict[str, Any]] = deque()  # calls
        self._unwritten_ids: Counter[str] = Counter()
        self._recipients: dict[str, str] = {}  # by the ids of the calls that have been written
        self._recipient = f"{FUNCTIONS}unknown"  # of the latest

    def write(self, messages: list[Message], *, is_continued: bool) -> Iterator[str]:
        preambles = _preambles(messages)
        answers = (
            index
            for index, message in enumerate(messages[:-1] if is_continued else messages)
            if message["role"] == "assistant" and index not in preambles and _text(message)
        )
        last_answer = max(answers, default=-1)
        for index, message in enumerate(messages):
            if message["role"] == "tool":
                yield from self._result(message)
                continue
            if index not in preambles or index - 1 not in preambles:
                yield from self._calls()
            if message["role"] == "assistant":
                yield from self._assistant(
                    message, thinks=index > last_answer, is_preamble=index in preambles
                )
            elif message["role"] == "system":
                yield _said("developer", f"# Instructions\n\n{_text(message)}")
            else:
                yield _said("user", _text(message))
        yield from self._calls()

    def _assistant(self, message: Message, *, thinks: bool, is_preamble: bool) -> Iterator[str]:
        text, reasoning = _text(message), _reasoning(message)
        if reasoning and thinks:
            yield HarmonyReasoningParser.write_reasoning(reasoning)
        if text or not (reasoning or is_preamble):
            yield f"{PREAMBLE if is_preamble else FINAL}{text}{END}"
        for call in message.get("tool_calls", ()):
            self._unwritten.append(call)
            self._unwritten_ids[_id(call.get("id"))] += 1

    def _calls(self) -> Iterator[str]:
        while self._unwritten:
            yield self._next_call()

    def _next_call(self) -> str:
        call = self._unwritten.popleft()
        name, call_id = call["function"]["name"], _id(call.get("id"))
        is_built_in = name not in self._declared and (name == "python" or "." in name)
        self._recipient = self._recipients[call_id] = name if is_built_in else FUNCTIONS + name
        self._unwritten_ids[call_id] -= 1
        return HarmonyToolParser.write_message_to(self._recipient, call["function"]["arguments"])

    def _result(self, message: Message) -> Iterator[str]:
        """Write a tool's result after its call, which is found by its id, or failing that by its place."""
        call_id, name = _id(message.get("tool_call_id")), message.get("name")
        if self._unwritten_ids[call_id]:
            waiting = self._unwritten_ids[call_id]
            while self._unwritten_ids[call_id] == waiting:
                yield self._next_call()
            author = self._recipient
        elif call_id and call_id in self._recipients:
            author = self._recipients[call_id]
        elif self._unwritten:
            yield self._next_call()
            author = self._recipient
        else:
            author = FUNCTIONS + name if name and isinstance(name, str) else self._recipient
        yield _said(f"{author[:MAX_AUTHOR_CHARS]} to=assistant{CHANNEL}commentary", _text(message))


def _id(value: object) -> str:
    return value if isinstance(value, str) else ""


def _preambles(messages: list[Message]) -> set[int]:
    """The assistant's messages whose text leads up to a call, and so is no answer."""
    found: set[int] = set()
    for index in reversed(range(len(messages))):
        if messages[index]["role"] == "assistant" and ("tool_calls" in messages[index] or index + 1 in found):
            found.add(index)
    return found
