"""Renders a conversation through the model's chat template, so that the model sees all of it.

What the template would ignore is written into the turns as text, in the form that the model's parsers read.
"""

import json
import re
import secrets
from collections.abc import Callable

from ninelives.config.settings import EngineSettings
from ninelives.errors import InvalidRequest, TooLarge
from ninelives.parsers.base import ReasoningParser, ToolParser
from ninelives.parsers.markdown import CodeTracker
from ninelives.text.history import (
    REASONING_NAMES,
    ROLES,
    Message,
    with_a_user,
    with_one_system,
    with_results_from_the_user,
    with_system_text,
    without_system,
)
from ninelives.text.media_marks import with_media_after_results
from ninelives.text.rendering import TemplateContext
from ninelives.text.repairs import RepairingRenderer
from ninelives.text.template_features import Features, find_features, with_a_known_effort


class ChatTemplate:
    """Changes a conversation only where the template needs it.

    `apply` is transformers' `apply_chat_template`, and `source` the template's text.
    """

    shows_format = False

    def __init__(
        self,
        apply: Callable[..., object],
        source: str,
        settings: EngineSettings,
        tool_parser: type[ToolParser],
        reasoning_parser: type[ReasoningParser] | None,
    ) -> None:
        self.source = source
        markers = (reasoning_parser.opener, reasoning_parser.closer) if reasoning_parser else ()
        defaults = settings.default_chat_template_kwargs or {}
        self._renderer = RepairingRenderer(apply, defaults, tool_parser.opener, markers)
        self._tool_parser = tool_parser
        self._reasoning_parser = reasoning_parser
        content_format = settings.chat_template_content_format
        self._plain = find_features(self._renderer, content_format, with_tools=False)
        self._with_tools = find_features(self._renderer, content_format, with_tools=True)
        # This marks the reasoning that we write. If the template puts an empty block before it, that is
        # removed.
        self._mark = secrets.token_hex(8)
        opener, closer = map(re.escape, markers or ("", ""))
        self._empty_block = re.compile(rf"{opener}\s*+{closer}\s*+{self._mark}")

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
        if continue_final_message:
            check_prefill(messages[-1], add_generation_prompt)
            if (thinking := self._with_thinking_prefill(messages, context)) is not None:
                return thinking
        text = self._render(messages, context, opens=add_generation_prompt, continues=continue_final_message)
        if continue_final_message and not text[-1:].isspace():
            # The client joins the answer to its prefill, so the whitespace that a template trims must stay.
            prefill = "\n".join(messages[-1]["content"])
            text += prefill[len(prefill.rstrip()) :]
        return text

    def _with_thinking_prefill(self, messages: list[Message], context: TemplateContext) -> str | None:
        """A template closes the thinking of every turn, so a prefill with its own follows a new turn's head.

        None for a prefill that the template can continue.
        """
        parser, last = self._reasoning_parser, messages[-1]
        if parser is None or last["role"] != "assistant":
            return None
        text, reasoning = "\n".join(last["content"]), last.get("reasoning")
        if reasoning and not text:
            prefill = parser.write_reasoning(reasoning, is_open=True)
        elif not reasoning and text.lstrip().startswith(parser.opener):
            prefill = text.lstrip()
        else:
            return None
        head = self._render(messages[:-1], context, opens=True, continues=False)
        return parser.without_begun_thinking(head) + prefill

    def _render(
        self, messages: list[Message], context: TemplateContext, *, opens: bool, continues: bool
    ) -> str:
        features = self._with_tools if context.tools and self._plain.shows_tools else self._plain
        self._check_roles(messages, features)
        try:
            messages, context = self._adapt(messages, context, features)
            text = self._renderer.render(
                messages, context, as_parts=features.takes_parts, opens=opens, continues=continues
            )
        except TooLarge:
            raise
        except Exception as error:
            reason = str(error).replace(self._mark, "")
            raise InvalidRequest(
                f"The chat template refused the messages: {reason:.300}", "messages"
            ) from None
        return self._empty_block.sub("", text).replace(self._mark, "") if self._mark in text else text

    def _check_roles(self, messages: list[Message], features: Features) -> None:
        if features.shows_other_roles:
            return
        for role in {message["role"] for message in messages}:
            if role not in ROLES and f"'{role}'" not in self.source and f'"{role}"' not in self.source:
                raise InvalidRequest(
                    f"messages has the role {role!r:.40}, which the chat template does not show; "
                    f"use one of {', '.join(ROLES)}.",
                    "messages",
                )

    def _adapt(
        self, messages: list[Message], context: TemplateContext, features: Features
    ) -> tuple[list[Message], TemplateContext]:
        if not features.shows_late_system:
            messages = with_one_system(messages)
        if context.documents and not features.shows_documents:
            listed = "\n".join(json.dumps(document, ensure_ascii=False) for document in context.documents)
            messages = with_system_text(messages, f"# Documents\n\n{listed}")
        if context.tools and not features.shows_tools:
            messages = with_system_text(messages, self._tool_parser.describe_tools(context.tools))
            context = context._replace(tools=())
        messages = [self._with_hidden_parts(self._with_quotes_kept(one), features) for one in messages]
        if not features.shows_results:
            messages = with_results_from_the_user(messages, self._tool_parser.write_result)
        elif not features.shows_media_of_results:
            messages = with_media_after_results(messages)
        if not features.shows_system:
            messages = without_system(messages)
        if features.needs_user:
            messages = with_a_user(messages)
        return messages, context._replace(variables=with_a_known_effort(context.variables, features.efforts))

    def _with_quotes_kept(self, message: Message) -> Message:
        """Protect a closer that an answer only quotes.

        In a turn with no reasoning, a template takes all before a closer for reasoning, and may drop it.
        """
        parser = self._reasoning_parser
        if parser is None or message["role"] != "assistant" or "reasoning" in message:
            return message
        before, closer, _ = "\n".join(message["content"]).partition(parser.closer)
        if not closer or before.lstrip().startswith(parser.opener):
            return message
        code = CodeTracker()
        code.push(before)
        code.end_run()
        return message if code.is_at_bare_line_start else message | dict.fromkeys(REASONING_NAMES, "")

    def _with_hidden_parts(self, message: Message, features: Features) -> Message:
        """Move the calls and the reasoning that the template would not show into the message's content."""
        calls, reasoning = message.get("tool_calls", ()), message.get("reasoning")
        texts = list(filter(None, message["content"]))
        is_bare_call = len(calls) == 1 and not texts and (features.shows_reasoning or not reasoning)
        moved: list[str] = []
        if calls and not features.shows_all_calls and not (is_bare_call and features.shows_a_call):
            functions = (call["function"] for call in calls)
            texts += (self._tool_parser.write_call(one["name"], one["arguments"]) for one in functions)
            moved.append("tool_calls")
        if reasoning and not features.shows_reasoning:
            parser = self._reasoning_parser
            thinking = (
                self._mark + parser.write_reasoning(reasoning) if parser else f"{reasoning.strip()}\n\n"
            )
            texts = [thinking + "\n".join(texts).lstrip("\n")]
            moved += REASONING_NAMES
        if not moved:
            return message
        kept = {key: value for key, value in message.items() if key not in moved}
        return kept | {"content": ["\n".join(texts)]}


def check_prefill(last: Message, add_generation_prompt: bool) -> None:
    field = "continue_final_message"
    if add_generation_prompt:
        raise InvalidRequest(f"{field} needs add_generation_prompt to be false.", field)
    if "tool_calls" in last:
        raise InvalidRequest(f"{field} cannot continue a message with tool calls; send their results.", field)
