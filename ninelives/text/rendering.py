"""Calls a chat template, in transformers' sandbox."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from ninelives.errors import InvalidRequest, StartupError, TooLarge
from ninelives.text.history import Message
from ninelives.text.media_marks import has_marks, template_parts

RENDERER_NAMES = ("self", "messages", "conversations")
# A template may write this many characters, and beyond them a few for each character of its input.
FREE_OUTPUT_CHARS = 1 << 22
MAX_GROWTH = 4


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
        # These names would reach the renderer and not the template, and one of them replaces the template.
        self._reserved = frozenset({*inspect.signature(apply).parameters, *RENDERER_NAMES})
        if reserved := self._reserved.intersection(defaults):
            raise StartupError(f"--default-chat-template-kwargs cannot set {min(reserved)}.")

    def check_variables(self, variables: Mapping[str, Any]) -> None:
        if reserved := self._reserved.intersection(variables):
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
            separate = texts if as_parts else ["\n".join(texts)]
            return [part for text in separate for part in template_parts(text)]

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


def limit_output(source: str) -> None:
    """Make this template raise TooLarge once it has written far more than it was given.

    A template may repeat a client's text in every turn, and the budget is charged for only a few copies.
    transformers has no option for this, so the method is replaced on the compiled template that it caches.
    """
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import _compile_jinja_template

    with suppress(TemplateSyntaxError):  # the first rendering reports it
        template = _compile_jinja_template(source)
        template.render = partial(_render_within_limit, template)


def _render_within_limit(template: Any, /, **variables: object) -> str:
    parts: list[str] = []
    chars, limit = 0, FREE_OUTPUT_CHARS
    for part in template.generate(variables):
        chars += len(part)
        if chars > limit == FREE_OUTPUT_CHARS:  # few prompts get this far, and only they are measured
            limit += MAX_GROWTH * len(repr(variables))
        if chars > limit:
            raise TooLarge(
                f"The chat template writes more than {limit} characters for these messages, which is the "
                "limit for their size; send fewer messages, or shorter tools and chat_template_kwargs.",
                "messages",
            )
        parts.append(part)
    return "".join(parts)
