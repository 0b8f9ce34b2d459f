"""Renders a conversation through the model's chat template."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ninelives.config.settings import EngineSettings
from ninelives.errors import InvalidRequest, StartupError
from ninelives.text.history import Message, with_a_user, with_one_system

ApplyChatTemplate = Callable[..., object]
"""transformers' `apply_chat_template`, which renders in a sandbox."""

RENDERER_NAMES = ("self", "messages", "conversations")
_SENTINEL = "a sentinel text"


class TemplateContext(NamedTuple):
    """What a template gets beside the messages."""

    variables: Mapping[str, Any] = {}
    tools: Sequence[Mapping[str, Any]] = ()
    documents: Sequence[Mapping[str, Any]] = ()


class ChatTemplate:
    """Renders samples to learn what the template accepts, and changes a conversation only where it must."""

    def __init__(self, apply: ApplyChatTemplate, settings: EngineSettings) -> None:
        self._apply = apply
        # These would reach the renderer and not the template. One of them replaces the template.
        self._reserved = {*inspect.signature(apply).parameters, *RENDERER_NAMES}
        self._defaults = settings.default_chat_template_kwargs or {}
        if reserved := self._reserved.intersection(self._defaults):
            raise StartupError(f"--default-chat-template-kwargs cannot set {min(reserved)}.")
        content_format = settings.chat_template_content_format
        self._takes_parts = content_format == "openai"
        if content_format == "auto" and not self._renders_last_message("user"):
            self._takes_parts = True
            self._takes_parts = self._renders_last_message("user")
        self._takes_late_system = self._renders_last_message("user", "assistant", "system")
        self._needs_user = not self._renders_last_message("system")

    def render(
        self,
        messages: list[Message],
        context: TemplateContext,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        if add_generation_prompt and continue_final_message:
            raise InvalidRequest(
                "continue_final_message needs add_generation_prompt to be false.", "continue_final_message"
            )
        if reserved := self._reserved.intersection(context.variables):
            raise InvalidRequest(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
        if not self._takes_late_system:
            messages = with_one_system(messages)
        if self._needs_user:
            messages = with_a_user(messages)
        try:
            return self._render(messages, context, add_generation_prompt, continue_final_message)
        except Exception as error:
            raise InvalidRequest(
                f"The chat template refused the messages: {error!s:.300}", "messages"
            ) from None

    def _render(self, messages: list[Message], context: TemplateContext, opens: bool, continues: bool) -> str:
        rendered = self._apply(
            [message | {"content": self._content(message["content"])} for message in messages],
            tools=list(context.tools) or None,
            documents=list(context.documents) or None,
            tokenize=False,
            add_generation_prompt=opens,
            continue_final_message=continues,
            **{**self._defaults, **context.variables},
        )
        return str(rendered)

    def _content(self, texts: list[str]) -> object:
        return [{"type": "text", "text": text} for text in texts] if self._takes_parts else "\n".join(texts)

    def _renders_last_message(self, *roles: str) -> bool:
        """Whether the last message of such a conversation appears in the prompt."""
        from jinja2 import TemplateSyntaxError

        messages = [{"role": role, "content": ["a"]} for role in roles[:-1]]
        try:
            return _SENTINEL in self._render(
                [*messages, {"role": roles[-1], "content": [_SENTINEL]}], TemplateContext(), True, False
            )
        except TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template has an error in line {error.lineno}: {error.message}"
            ) from None
        except Exception:
            return False
