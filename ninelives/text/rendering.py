"""Calls a chat template, in transformers' sandbox."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ninelives.errors import InvalidRequest, StartupError
from ninelives.text.history import Message
from ninelives.text.media_marks import has_marks, template_parts

RENDERER_NAMES = ("self", "messages", "conversations")


class TemplateContext(NamedTuple):
    """What a template gets beside the messages."""

    variables: Mapping[str, Any] = {}
    tools: Sequence[Mapping[str, Any]] = ()
    documents: Sequence[Mapping[str, Any]] = ()
    answer_schema: Mapping[str, Any] | str | None = None  # only for a template that `shows_format`


class Renderer:
    """`apply` is transformers' `apply_chat_template`, and `defaults` are the operator's variables."""

    def __init__(self, apply: Callable[..., object], defaults: Mapping[str, Any]) -> None:
        self._apply = apply
        self._defaults = defaults
        # These would reach the renderer and not the template. One of them replaces the template.
        self.reserved = frozenset({*inspect.signature(apply).parameters, *RENDERER_NAMES})
        if reserved := self.reserved.intersection(defaults):
            raise StartupError(f"--default-chat-template-kwargs cannot set {min(reserved)}.")

    def check_variables(self, variables: Mapping[str, Any]) -> None:
        if reserved := self.reserved.intersection(variables):
            raise InvalidRequest(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")

    def render(
        self,
        messages: Sequence[Message],
        context: TemplateContext,
        *,
        as_parts: bool,
        opens: bool = True,
        continues: bool = False,
    ) -> str:
        """Raises whatever the template does."""

        def content(texts: list[str]) -> object:
            if not as_parts and not has_marks(texts):
                return "\n".join(texts)
            return [
                part for text in (texts if as_parts else ["\n".join(texts)]) for part in template_parts(text)
            ]

        rendered = self._apply(
            [message | {"content": content(message["content"])} for message in messages],
            tools=list(context.tools) or None,
            documents=list(context.documents) or None,
            tokenize=False,
            add_generation_prompt=opens,
            continue_final_message=continues,
            **{**self._defaults, **context.variables},
        )
        return str(rendered)
