"""From a call's prompt or messages to token ids."""

from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeGuard

from ninelives.config.resolve import Deployment
from ninelives.errors import InvalidRequest, TooLarge
from ninelives.lifecycle.options import MAX_BATCH_SIZE, MAX_CHOICES, MAX_TOKENIZED, Options
from ninelives.lifecycle.placeholders import Placeholders, truncate_spans
from ninelives.media.items import Media
from ninelives.messages.media import MediaSpan
from ninelives.messages.requests import Hints
from ninelives.text.clock import read_local_time_s, time_formats, time_variables
from ninelives.text.history import Message, read_messages
from ninelives.text.media_marks import marks_in
from ninelives.text.prefixes import common_prefix_length, prefixes_of_later_prompts
from ninelives.text.rendering import TemplateContext
from ninelives.text.special_tokens import ChatTokenizer
from ninelives.text.tokenizer import Tokenizer

Tokens = tuple[int, ...]

PROMPT_TYPES = (str, list, tuple)  # a text, or token ids


class _EncodedChat(NamedTuple):
    text: str
    token_ids: list[int]
    encode: Callable[[str], list[int]]  # a start of the text, in the same way
    spans: Sequence[MediaSpan] = ()


class ChatPrompt(NamedTuple):
    tokens: Tokens
    spans: tuple[MediaSpan, ...]
    hints: Hints  # the places at which a recurrent state or a window is worth keeping


class PromptProcessor:
    """The part of validation that renders, tokenizes and truncates."""

    def __init__(self, deployment: Deployment, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._max_length = deployment.worker.max_length
        self._vocab_size = deployment.worker.model.vocab_size
        self._vision = deployment.worker.model.vision
        forgets = bool(deployment.capacity.num_slots or deployment.capacity.window)
        self._needs_hints = forgets and deployment.settings.enable_prefix_caching

    def batch(self, prompt: object, options: Options) -> list[Tokens]:
        """`prompt` is a text, a list of token ids, or a list of either."""
        prompts = prompt if is_list_of(prompt, PROMPT_TYPES) else [prompt]
        if len(prompts) * options.n > MAX_CHOICES:
            raise InvalidRequest(
                f"prompt and n make {len(prompts) * options.n} choices; the limit is {MAX_CHOICES}.", "prompt"
            )
        sizes = [len(one) if isinstance(one, PROMPT_TYPES) else 0 for one in prompts]
        if len(prompts) > 1 and sum(sizes) > MAX_BATCH_SIZE:
            raise InvalidRequest(
                f"prompt lists {sum(sizes)} characters and token ids; the limit is {MAX_BATCH_SIZE}.",
                "prompt",
            )
        # A refusal need not wait for tokenizing: first what is cheap to check, then the longest texts.
        order = sorted(
            range(len(prompts)), key=lambda i: (sizes[i] > 0 and isinstance(prompts[i], str), -sizes[i])
        )
        special = options.add_special_tokens is not False
        tokens = {i: self._tokens_of(prompts[i], "prompt", special, options) for i in order}
        return [tokens[i] for i in range(len(prompts))]

    def chat(
        self, messages: object, media: Sequence[Media], options: Options, local_time_s: int
    ) -> ChatPrompt:
        conversation, context = read_messages(messages), self._context(options, local_time_s)
        must_fit = not self._truncated_length(options)
        chat = self._encode_chat(conversation, media, context, options, must_fit=must_fit)
        token_ids, spans = self._truncated_chat(chat, options)
        prompt = self._tokens_of(token_ids, "messages", False, options)
        if not self._needs_hints:
            return ChatPrompt(prompt, spans, Hints())
        template = self._chat_tokenizer().chat_template
        starts = prefixes_of_later_prompts(template, conversation, chat.text, context)
        lengths = (common_prefix_length(prompt, tuple(chat.encode(start))) for start in starts)
        return ChatPrompt(prompt, spans, Hints(*lengths))

    def tokenize_chat(self, messages: object, media: Sequence[Media], options: Options) -> list[int]:
        conversation, context = read_messages(messages), self._context(options, read_local_time_s())
        chat = self._encode_chat(conversation, media, context, options, must_fit=False)
        return self._truncated_chat(chat, options)[0]

    def tokenize(self, text: object, field: str, add_special_tokens: bool) -> list[int]:
        """Whether or not it fits the context."""
        if not isinstance(text, str):
            raise InvalidRequest(f"{field} must be a text.", field)
        return self._encode(self._tokenizer, text, field, add_special_tokens, must_fit=False)

    def too_long(self, length: int, remark: str = "", *, maximum: int | None = None) -> InvalidRequest:
        # LiteLLM, langchain and Claude Code each recognise one part of this wording.
        return InvalidRequest(
            f"This model's maximum context length is {self._max_length} tokens. "
            f"The prompt is too long: {length} tokens > {maximum or self._max_length} maximum.{remark}",
            "input_tokens",
        )

    def at_least_too_long(self, least_tokens: int) -> InvalidRequest:
        return self.too_long(least_tokens, " That count is a lower bound.")

    def _chat_tokenizer(self) -> ChatTokenizer:
        if not isinstance(self._tokenizer, ChatTokenizer):
            raise InvalidRequest(
                "This model has no chat template; send a prompt instead of messages, or set --chat-template.",
                "messages",
            )
        return self._tokenizer

    @cached_property
    def _time_formats(self) -> list[str]:
        return time_formats(self._chat_tokenizer().chat_template.source)

    def _context(self, options: Options, local_time_s: int) -> TemplateContext:
        effort = options.reasoning_effort
        implied = {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        shows_format = self._chat_tokenizer().chat_template.shows_format
        return TemplateContext(
            implied | options.chat_template_kwargs | time_variables(self._time_formats, local_time_s),
            list(map(_without_input_grammar, options.tools)),
            options.documents,
            answer_schema=options.structured_outputs.get("json") or None if shows_format else None,
        )

    def _encode_chat(
        self,
        conversation: list[Message],
        media: Sequence[Media],
        context: TemplateContext,
        options: Options,
        *,
        must_fit: bool,
    ) -> _EncodedChat:
        tokenizer, adds = self._chat_tokenizer(), bool(options.add_special_tokens)
        render = partial(
            tokenizer.chat_template.render,
            add_generation_prompt=options.add_generation_prompt,
            continue_final_message=options.continue_final_message,
        )
        text = render(conversation, context)

        def render_masked() -> str | None:
            try:
                masked = tokenizer.mask_messages(conversation), TemplateContext(*map(tokenizer.mask, context))
                is_same = masked == (conversation, context)
            except RecursionError:
                raise InvalidRequest("messages or tools are nested too deeply.", "messages") from None
            return None if is_same else render(*masked)

        if not (media and self._vision):
            return self._encode_rendering(text, render_masked, adds, must_fit=must_fit)
        marks, masked = (
            marks_in(one for message in conversation for one in message["content"]),
            render_masked(),
        )
        placeholders = Placeholders(self._vision, [media[mark.number] for mark in marks], masked or text)
        expand_text, expand_tokens = placeholders.expand_text, placeholders.expand_tokens
        chat = self._encode_rendering(
            expand_text(text), lambda: masked and expand_text(masked), adds, must_fit=must_fit
        )

        def encode(start: str) -> list[int]:
            return expand_tokens(chat.encode(expand_text(start)), is_whole=False)[0]

        token_ids, spans = expand_tokens(chat.token_ids, is_whole=True)
        return _EncodedChat(text, token_ids, encode, spans)

    def _encode_rendering(
        self, text: str, render_masked: Callable[[], str | None], adds: bool, *, must_fit: bool
    ) -> _EncodedChat:
        """Only the special tokens that the template wrote are real. Any other is encoded as characters.

        The masked rendering is None if the client's texts have nothing to mask.
        """
        tokenizer = self._chat_tokenizer()
        token_ids = self._encode(tokenizer, text, "messages", adds, must_fit=must_fit)
        plain = _EncodedChat(text, token_ids, partial(tokenizer.encode, add_special_tokens=adds))
        if (masked := render_masked()) is None:
            return plain
        own = tokenizer.special_tokens_in(masked)
        if tokenizer.has_only(own, token_ids, are_added=adds):
            return plain
        literal = tokenizer.literal

        def encode(start: str) -> list[int]:
            within = [token for token in own if token.start + len(token.text) <= len(start)]
            return literal.encode(literal.spell(start, within), add_special_tokens=adds)

        token_ids = self._encode(literal, literal.spell(text, own), "messages", adds, must_fit=must_fit)
        return _EncodedChat(text, token_ids, encode)

    def _truncated_chat(
        self, chat: _EncodedChat, options: Options
    ) -> tuple[list[int], tuple[MediaSpan, ...]]:
        kept = _truncated(range(len(chat.token_ids)), self._truncated_length(options), options)
        positions, spans = truncate_spans(chat.spans, kept[0], kept[-1] + 1) if kept else (slice(0), [])
        return chat.token_ids[positions], tuple(spans)

    def _encode(
        self, tokenizer: Tokenizer, text: str, field: str, adds: bool, *, must_fit: bool
    ) -> list[int]:
        """A text that is far over the context, or else over what may be tokenized, is refused unread."""
        check_text([text], field)
        limit = self._max_length if must_fit else max(MAX_TOKENIZED, self._max_length)
        if not tokenizer.surely_exceeds(text, limit):
            return tokenizer.encode(text, add_special_tokens=adds)
        if must_fit:
            raise self.at_least_too_long(limit + 1)
        raise TooLarge(f"{field} has more than {limit} tokens, which is the limit.", field)

    def _tokens_of(self, prompt: object, field: str, add_special_tokens: bool, options: Options) -> Tokens:
        """One prompt as token ids that fit the context."""
        kept = self._truncated_length(options)
        if isinstance(prompt, str):
            prompt = self._encode(self._tokenizer, prompt, field, add_special_tokens, must_fit=not kept)
        if not isinstance(prompt, list | tuple):
            forms = "a text, a list of token ids, or a list of either"
            raise InvalidRequest(f"{field} must be {forms}, not {type(prompt).__name__}.", field)
        if not prompt:
            raise InvalidRequest(f"{field} is empty.", field)
        tokens = _truncated(prompt, kept, options)
        if len(tokens) > self._max_length:
            raise self.too_long(len(tokens))
        check_token_ids(tokens, self._vocab_size, field)
        return tuple(tokens)

    def _truncated_length(self, options: Options) -> int | None:
        """-1 keeps as much as leaves room for `max_tokens`, or else for one token."""
        count, reply = options.truncate_prompt_tokens, options.max_tokens
        if count == -1:
            return self._max_length - (1 if reply is None or reply >= self._max_length else reply)
        return count


def _truncated(tokens: Sequence[int], kept: int | None, options: Options) -> Sequence[int]:
    if not kept:
        return tokens
    return tokens[-kept:] if options.truncation_side == "left" else tokens[:kept]


def _without_input_grammar(tool: dict[str, Any]) -> dict[str, Any]:
    """That key is the engine's. A custom tool's description shows its grammar, under any template."""
    function = tool.get("function")
    if not isinstance(function, dict) or "input_grammar" not in function:
        return tool
    return tool | {"function": {key: value for key, value in function.items() if key != "input_grammar"}}


def is_list_of(given: object, kinds: tuple[type, ...]) -> TypeGuard[Sequence[object]]:
    """Only the first item is looked at. Validation refuses any other that is of the wrong type."""
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], kinds)


def check_token_ids(token_ids: Collection[Any], vocab_size: int, field: str) -> None:
    if strays := set(map(type, token_ids)) - {int}:
        stray = min(kind.__name__ for kind in strays)
        raise InvalidRequest(f"{field} must hold token ids of the type int, not {stray}.", field)
    if token_ids and (min(token_ids) < 0 or max(token_ids) >= vocab_size):
        raise InvalidRequest(f"{field} must hold token ids from 0 to {vocab_size - 1}.", field)


def check_text(texts: Iterable[str], field: str) -> None:
    try:
        for text in texts:
            if not text.isascii():
                text.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(f"{field} holds a lone surrogate, which is not text.", field) from None
