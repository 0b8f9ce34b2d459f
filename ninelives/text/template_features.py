"""Finds what a chat template shows the model, by rendering samples through it at start-up."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ninelives.errors import StartupError
from ninelives.text.history import Message
from ninelives.text.media_marks import MediaMark
from ninelives.text.rendering import Renderer, TemplateContext

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")

_SENTINEL = "a_sentinel"
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string", "description": "A."}}, "required": []}


class Features(NamedTuple):
    """Each is true if that part of a conversation reaches the prompt, and the template does not refuse it."""

    takes_parts: bool  # content is a list of parts, and not a text
    needs_user: bool
    shows_system: bool
    shows_late_system: bool
    shows_other_roles: bool
    shows_tools: bool
    shows_documents: bool
    shows_a_call: bool
    shows_all_calls: bool  # several in one turn, with its text
    shows_results: bool
    shows_media_of_results: bool
    shows_reasoning: bool  # of the latest turn at least; a template may drop that of earlier ones on purpose
    efforts: tuple[str, ...]  # the values of `reasoning_effort` that it takes


def find_features(renderer: Renderer, content_format: str, *, with_tools: bool) -> Features:
    """Try the template for chats with tools, or the one without, as a model may have both.

    Raises StartupError.
    """
    tools = [sample_tool("f")] if with_tools else []
    takes_parts = content_format == "openai"

    def shows(*messages: Message, count: int = 1, **context: Any) -> bool:
        rendered = _sample(renderer, messages, TemplateContext(tools=tools)._replace(**context), takes_parts)
        return rendered.count(_SENTINEL) >= count

    user, asked = sample_message("user", "a"), sample_message("user")
    if content_format == "auto" and not shows(asked):
        takes_parts = True  # `shows` reads it, so the next sample is rendered as parts
        takes_parts = shows(asked)
    a_call, two_calls = _called("", _SENTINEL), _called(_SENTINEL, _SENTINEL, _SENTINEL)
    thought = {"reasoning": _SENTINEL, "reasoning_content": _SENTINEL}
    shows_a_call = shows(user, a_call, _result("a")) or shows(user, a_call)
    before_result = _called("", "a") if shows_a_call else sample_message("assistant", "a")

    document = {"title": _SENTINEL, "text": _SENTINEL}
    return Features(
        takes_parts=takes_parts,
        needs_user=not shows(sample_message("system")),
        shows_system=shows(sample_message("system"), user) or not shows(asked),
        shows_late_system=shows(user, sample_message("assistant", "a"), sample_message("system")),
        shows_other_roles=shows(user, sample_message("narrator")) or not shows(asked),
        shows_tools=shows(user, tools=[sample_tool(_SENTINEL)])
        or shows(sample_message("system", "a"), user, tools=[sample_tool(_SENTINEL)]),
        shows_documents=shows(user, documents=[document]),
        shows_a_call=shows_a_call,
        shows_all_calls=shows(user, two_calls, _result("a"), count=3) or shows(user, two_calls, count=3),
        shows_results=shows(user, before_result, _result()),
        shows_media_of_results=_shows_picture(renderer, [user, before_result, _result()], tools),
        shows_reasoning=shows(user, _called("", "a") | thought, _result("a"))
        or shows(user, sample_message("assistant", "a") | thought),
        efforts=tuple(
            effort
            for effort in ("none", *EFFORTS)
            if shows(asked, variables={"reasoning_effort": effort, "enable_thinking": effort != "none"})
        ),
    )


def with_a_known_effort(variables: Mapping[str, Any], efforts: Sequence[str]) -> Mapping[str, Any]:
    """Templates know different levels, and refuse the rest. Take the nearest, and of two the higher."""
    asked = variables.get("reasoning_effort")
    if asked in efforts or asked not in ("none", *EFFORTS):
        return variables
    known = [effort for effort in reversed(EFFORTS) if effort in efforts]
    if asked == "none" or not known:
        return {name: value for name, value in variables.items() if name != "reasoning_effort"}
    nearest = min(known, key=lambda effort: abs(EFFORTS.index(effort) - EFFORTS.index(asked)))
    return {**variables, "reasoning_effort": nearest}


def _sample(renderer: Renderer, messages: Sequence[Message], context: TemplateContext, as_parts: bool) -> str:
    """Render a sample. It is empty if the template refuses it."""
    from jinja2 import TemplateSyntaxError

    try:
        return renderer.render(messages, context, as_parts=as_parts)
    except TemplateSyntaxError as error:
        raise StartupError(
            f"The chat template has an error in line {error.lineno}: {error.message}"
        ) from None
    except Exception:
        return ""


def _shows_picture(renderer: Renderer, messages: list[Message], tools: list[dict[str, Any]]) -> bool:
    """Whether the template shows an image in the last message. One that only prints the parts does not."""
    *earlier, last = messages
    pictured = [*earlier, last | {"content": [*last["content"], str(MediaMark("image", 0))]}]
    plain, shown = (
        _sample(renderer, one, TemplateContext(tools=tools), True) for one in (messages, pictured)
    )
    return len(shown) > len(plain) and shown.count("type") == plain.count("type")


def sample_message(role: str, text: str = _SENTINEL) -> Message:
    return {"role": role, "content": [text]}


def sample_tool(name: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "description": "A.", "parameters": _PARAMETERS}}


def _called(text: str, *values: str) -> Message:
    """An assistant's turn with calls.

    Each id has nine characters, as Mistral's templates refuse any other.
    """
    calls = [
        {"id": f"call{index:05}", "type": "function", "function": {"name": "f", "arguments": {"a": value}}}
        for index, value in enumerate(values)
    ]
    return sample_message("assistant", text) | {"tool_calls": calls}


def _result(text: str = _SENTINEL) -> Message:
    return sample_message("tool", text) | {"tool_call_id": "call00000", "name": "f"}
