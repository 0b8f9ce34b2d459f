"""Meets the demands that some chat templates make of a conversation, and that clients do not know of.

A repair is used only if a sample comes out wrong without it, and right with it.
"""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ninelives.text.history import Message, leading_system
from ninelives.text.rendering import Renderer, TemplateContext
from ninelives.text.template_features import sample_message, sample_tool

_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_LABEL = re.compile(r"label_\d")


class _HiddenTexts:
    """Hides texts from a template, which sees a secret stand-in for each. It serves one rendering."""

    def __init__(self, call_opener: str, thinking_markers: Sequence[str]) -> None:
        self.thinking_markers = thinking_markers
        self._call_opener = call_opener
        self._secret = secrets.token_hex(8)
        self._texts: list[tuple[str, bool]] = []

    def hide(self, text: str, *, is_before_call: bool = False) -> str:
        """Return a stand-in. The text comes back once: in its place, or before the call that holds it."""
        self._texts.append((text, is_before_call))
        return f"{self._secret}{len(self._texts) - 1}{self._secret}"

    def restore(self, rendered: str) -> str:
        waiting, parts = dict(enumerate(self._texts)), rendered.split(self._secret)
        for index in range(1, len(parts), 2):
            text, is_before_call = waiting.pop(int(parts[index]), ("", False))
            parts[index] = "" if is_before_call else text
            if is_before_call:
                place = parts[index - 1].rindex(self._call_opener)
                parts[index - 1] = parts[index - 1][:place] + text + parts[index - 1][place:]
        return "".join(parts)


_Repair = Callable[[list[Message], _HiddenTexts], list[Message]]


class RepairingRenderer(Renderer):
    """`thinking_markers` are the opener and the closer, or nothing if the model does not think."""

    def __init__(
        self,
        apply: Callable[..., object],
        defaults: Mapping[str, Any],
        call_opener: str,
        thinking_markers: Sequence[str],
    ) -> None:
        super().__init__(apply, defaults)
        self._markers = call_opener, thinking_markers
        self._repairs: list[_Repair] = []
        as_parts = not self._shows([{"role": "user", "content": ["label_1"]}], as_parts=False)
        for repair, sample in _samples(call_opener, thinking_markers):
            if not self._shows(sample, as_parts=as_parts):
                self._repairs.append(repair)
                if not self._shows(sample, as_parts=as_parts):
                    self._repairs.pop()

    def render(
        self,
        messages: Sequence[Message],
        context: TemplateContext,
        *,
        as_parts: bool,
        opens: bool = True,
        continues: bool = False,
    ) -> str:
        repaired, hidden = list(messages), _HiddenTexts(*self._markers)
        for repair in self._repairs:
            repaired = repair(repaired, hidden)
        text = super().render(repaired, context, as_parts=as_parts, opens=opens, continues=continues)
        return hidden.restore(text)

    def _shows(self, sample: list[Message], *, as_parts: bool) -> bool:
        """Whether the sample's labels all reach the prompt, in their order."""
        context = TemplateContext(
            tools=[sample_tool("f")] if any("tool_calls" in one for one in sample) else []
        )
        with suppress(Exception):
            shown = _LABEL.findall(self.render(sample, context, as_parts=as_parts))
            return shown == _LABEL.findall(str(sample))
        return False


def _with_short_ids(messages: list[Message], hidden: _HiddenTexts) -> list[Message]:
    """Mistral's ids have nine letters and digits. Any other gives way to the call's number in the chat."""
    repaired, count = [], 0
    unanswered: dict[str, list[str]] = {}  # the latest turn's new ids, by the one that the client gave
    for message in messages:
        changes: Message = {}
        if calls := message.get("tool_calls"):
            unanswered, changes = {}, {"tool_calls": []}
            for call in calls:
                count += 1
                short = _short_id(call.get("id"), count)
                unanswered.setdefault(str(call.get("id")), []).append(short)
                changes["tool_calls"].append(call | {"id": short})
        elif message["role"] == "tool":
            own = unanswered.get(str(given := message.get("tool_call_id")))
            changes = {"tool_call_id": own.pop(0) if own else _short_id(given, count)}
        repaired.append(message | changes)
    return repaired


def _short_id(given: object, number: int) -> str:
    return given if isinstance(given, str) and _SHORT_ID.fullmatch(given) else f"c{number:08}"


def _with_alternating_turns(messages: list[Message], hidden: _HiddenTexts) -> list[Message]:
    """Neighbours of one role are merged, and a blank turn fills a gap. Calls and results are no turns."""
    repaired: list[Message] = []
    expected = "user"
    for message in messages:
        role, last = message["role"], repaired[-1] if repaired else {}
        if role in ("user", "assistant") and last.get("role") == role and "tool_calls" not in last:
            texts, expected = repaired.pop()["content"], role
            texts += ("", *message["content"]) if any(message["content"]) else ()
            repaired.append(last | message | {"content": texts})
        else:
            if role in ("user", "assistant") and role != expected and "tool_calls" not in message:
                repaired.append({"role": expected, "content": [" "]})
            repaired.append(message | {"content": list(message["content"])})
        if role in ("user", "assistant") and "tool_calls" not in message:
            expected = "assistant" if role == "user" else "user"
    return repaired


def _with_a_user_first(messages: list[Message], hidden: _HiddenTexts) -> list[Message]:
    """Put a blank user turn before a chat that opens with the assistant's greeting."""
    is_greeted = bool(messages) and messages[0]["role"] == "assistant"
    return [{"role": "user", "content": [" "]}, *messages] if is_greeted else messages


def _with_no_empty_answers(messages: list[Message], hidden: _HiddenTexts) -> list[Message]:
    """Make an empty answer a space.

    A client keeps it in its history, so a refusal would end the chat for good.
    """

    def repaired(message: Message) -> Message:
        is_empty = "tool_calls" not in message and not any(message["content"])
        return message | {"content": [" "]} if message["role"] == "assistant" and is_empty else message

    return [*map(repaired, messages[:-1]), *messages[-1:]]  # the last may be a prefill


def _with_system_in_last_question(messages: list[Message], hidden: _HiddenTexts) -> list[Message]:
    """Mistral Nemo's template puts the system text there itself, but only if no message follows."""
    leading = leading_system(messages)
    rest = messages[len(leading) :]
    last = max((index for index, message in enumerate(rest) if message["role"] == "user"), default=None)
    if not leading or last is None or last == len(rest) - 1:
        return messages
    texts = [text for message in leading for text in message["content"]]
    rest[last] = rest[last] | {"content": [*texts, "", *rest[last]["content"]]}
    return rest


def _with_text_before_calls(messages: list[Message], hidden: _HiddenTexts) -> list[Message]:
    """Keep a turn's text before its calls, where the model wrote it.

    Gemma 4's template puts it after the results, and ends the turn.
    """

    def repaired(message: Message) -> Message:
        if "tool_calls" not in message or not (text := "\n".join(message["content"])):
            return message
        first, *others = message["tool_calls"]
        name = hidden.hide(text, is_before_call=True) + first["function"]["name"]
        first = first | {"function": first["function"] | {"name": name}}
        return message | {"content": [], "tool_calls": [first, *others]}

    return list(map(repaired, messages))


def _with_quoted_markers(messages: list[Message], hidden: _HiddenTexts) -> list[Message]:
    """Hide the thinking markers that an answer only quotes, since a template may cut the answer at them.

    Real thinking in an answer is left for the template to cut.
    """
    opener, closer = hidden.thinking_markers

    def repaired(message: Message) -> Message:
        text = "\n".join(message["content"])
        is_quoting = "reasoning" in message if closer in text else opener in text
        if message["role"] != "assistant" or not is_quoting:
            return message
        pattern = f"{re.escape(opener)}|{re.escape(closer)}"
        return message | {"content": [re.sub(pattern, lambda marker: hidden.hide(marker[0]), text)]}

    return list(map(repaired, messages))


def _samples(call_opener: str, thinking_markers: Sequence[str]) -> list[tuple[_Repair, list[Message]]]:
    """Each repair, and a conversation that needs it."""

    def loop(text: str, *ids: str) -> list[Message]:
        function = {"name": "f", "arguments": {"a": "label_3"}}
        calls = [{"id": one, "type": "function", "function": function} for one in ids]
        results = (sample_message("tool", "label_4") | {"tool_call_id": one, "name": "f"} for one in ids)
        return [asked, sample_message("assistant", text) | {"tool_calls": calls}, *results]

    asked = sample_message("user", "label_1")
    samples: list[tuple[_Repair, list[Message]]] = [
        (_with_short_ids, loop("", "call_1")),
        (_with_alternating_turns, [asked, sample_message("user", "label_2")]),
        (_with_a_user_first, [sample_message("assistant", "label_0"), asked]),
        (_with_no_empty_answers, [asked, sample_message("assistant", ""), sample_message("user", "label_2")]),
        (_with_system_in_last_question, [sample_message("system", "label_0"), *loop("", "call00001")]),
    ]
    if call_opener:
        samples.append((_with_text_before_calls, loop("label_2", "call00001", "call00002")))
    if thinking_markers:
        answer = sample_message("assistant", "label_2 `{}` label_3 `{}` label_4".format(*thinking_markers))
        answer |= {"reasoning": "", "reasoning_content": ""}
        samples.append((_with_quoted_markers, [asked, answer, asked]))
    return samples
