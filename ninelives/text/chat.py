"""Renders a conversation through the model's chat template."""

import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ninelives.errors import InvalidRequest
from ninelives.text.tokenizer import Template

MAX_MESSAGES = 10_000
MAX_PARSED_CHARS = 1 << 20  # of one tool call's arguments; parsing holds the GIL
RENDERER_NAMES = ("self", "messages", "conversations")


def render_chat(
    template: Template | None,
    messages: object,
    *,
    add_generation_prompt: bool,
    continue_final_message: bool,
    variables: Mapping[str, Any],
) -> str:
    if not isinstance(messages, list | tuple) or not 1 <= len(messages) <= MAX_MESSAGES:
        raise InvalidRequest(f"messages must be a list of 1 to {MAX_MESSAGES} messages.", "messages")
    conversation = [_flatten(message, f"messages[{index}]") for index, message in enumerate(messages)]
    if template is None:
        raise InvalidRequest(
            "This model has no chat template; send a prompt instead of messages.", "messages"
        )
    if add_generation_prompt and continue_final_message:
        raise InvalidRequest(
            "continue_final_message needs add_generation_prompt to be false.", "continue_final_message"
        )
    # These would reach the renderer and not the template. One of them replaces the template.
    if reserved := variables.keys() & {*inspect.signature(template).parameters, *RENDERER_NAMES}:
        raise InvalidRequest(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
    try:
        rendered = template(
            conversation,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            **variables,
        )
    except Exception as error:
        raise InvalidRequest(f"The chat template refused the messages: {error!s:.300}", "messages") from None
    return str(rendered)


def _flatten(message: object, where: str) -> dict[str, Any]:
    """Templates expect text for content, and some silently drop a list of parts."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidRequest(f"{where} must be an object with a role.", "messages")
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(_text_of(part, f"{where}.content[{i}]") for i, part in enumerate(content))
    if not isinstance(content, str | None):
        raise InvalidRequest(f"{where}.content must be text or a list of text parts.", "messages")
    flat = {**message, "content": content or ""}
    if isinstance(calls := message.get("tool_calls"), list):
        flat["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    return flat


def _with_parsed_arguments(call: object) -> object:
    """Clients send a call's arguments as JSON text, sometimes broken. Qwen3.5's template needs a mapping."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(call, Mapping) or not isinstance(function, Mapping):
        return call
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str) and len(arguments) <= MAX_PARSED_CHARS:
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if not isinstance(arguments, Mapping):
        arguments = {"arguments": arguments}
    return {**call, "function": {**function, "arguments": arguments}}


def _text_of(part: object, where: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, Mapping) else None
    if isinstance(part, Mapping) and isinstance(kind, str):
        if kind not in ("text", "input_text", "output_text", "refusal"):
            raise InvalidRequest(
                f"{where} has type {kind!r:.40}, but image, audio, video and file inputs are not supported.",
                "messages",
            )
        if isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
            return text
    raise InvalidRequest(f"{where} must be an object with a type and a text.", "messages")
