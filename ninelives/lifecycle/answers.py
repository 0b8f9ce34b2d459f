"""What an answer may hold: the grammar that the worker follows, and the layout that the host reads it by."""

from typing import NamedTuple

from msgspec.structs import replace

from ninelives.config.resolve import Deployment
from ninelives.errors import InvalidRequest
from ninelives.lifecycle.options import MAX_BAD_WORDS_CHARS, Options
from ninelives.lifecycle.prompts import Tokens, check_text
from ninelives.messages.grammar import Grammar, Thinking
from ninelives.text.grammars.spec import GrammarSpec, read_format, write_grammar_spec
from ninelives.text.splitter import Layout
from ninelives.text.thinking import CLOSER, GAP, OPENER
from ninelives.text.tokenizer import Tokenizer
from ninelives.text.tools import CALL_OPENER, Calling, Form, read_choice, read_tools

_FORMS: dict[str | None, Form] = {"qwen3_coder": "xml", "qwen3_xml": "xml", "hermes": "json", None: "bare"}


class Demands(NamedTuple):
    """The part of a call that is the same for all its prompts."""

    grammar: Grammar
    calling: Calling | None
    size_chars: int  # of the tools and the format


class Answers:
    """The part of validation that reads a call's tools, format, thinking and bad words."""

    def __init__(self, deployment: Deployment, tokenizer: Tokenizer) -> None:
        settings, size = deployment.settings, deployment.worker.model.vocab_size
        self._tokenizer = tokenizer
        self._vocab_size = size
        self._form = _FORMS[settings.tool_call_parser]
        self._lets_model_choose = settings.enable_auto_tool_choice
        self._parses_reasoning = settings.reasoning_parser is not None
        self._think_marks = tokenizer.marks(size, OPENER, CLOSER)
        self._call_mark = next(iter(tokenizer.marks(size, CALL_OPENER)), None)

    def demands(self, options: Options, stops: frozenset[int]) -> Demands:
        """`stops` holds the end-of-text tokens even under `ignore_eos`: a grammar must be able to end."""
        own_format = read_format(options.structured_outputs)
        calling = self._calling(options, has_format=own_format is not None)
        if calling and calling.rest == "nothing":
            own_format = None
        written = write_grammar_spec(GrammarSpec(own_format, calling)) if own_format or calling else ""
        recipe = written if own_format or (calling and calling.is_enforced) else ""
        if recipe and not stops:
            raise InvalidRequest(
                "A grammar needs a token to end on, and this model has none; set stop_token_ids.",
                "stop_token_ids",
            )
        if options.allowed_token_ids and (recipe or (self._think_marks and _budget(options) is not None)):
            raise InvalidRequest(
                "allowed_token_ids cannot be combined with structured_outputs, enforced tools or "
                "thinking_token_budget, as that may leave no token to pick.",
                "allowed_token_ids",
            )
        return Demands(Grammar(recipe, bad_words=self._bad_words(options, stops)), calling, len(written))

    def shape(
        self, prompt: Tokens, options: Options, demands: Demands
    ) -> tuple[Grammar | None, Layout | None]:
        """The worker's part and the host's, for one prompt. Each is None if it would have nothing to do."""
        grammar, calling = demands.grammar, demands.calling
        is_parsed = self._parses_reasoning and bool(options.parse_reasoning)
        thinking = self._thinking(prompt, options, demands, is_parsed=is_parsed)
        if thinking and (grammar.spec or thinking.budget is not None):
            grammar = replace(grammar, thinking=thinking)
        # Calls are never parsed out of thinking, so tools set it apart even if the call did not ask for that.
        set_apart = thinking if is_parsed or (calling and self._parses_reasoning) else None
        layout = Layout(set_apart, options.include_reasoning, calling, demands.size_chars)
        binds = grammar.spec or grammar.thinking or grammar.bad_words
        return grammar if binds else None, layout if set_apart or calling else None

    def _calling(self, options: Options, *, has_format: bool) -> Calling | None:
        offered = read_tools(options.tools) if options.tools else {}
        mode, tools = read_choice(options.tool_choice, offered)
        if mode == "none":
            return None
        if mode == "auto" and not self._lets_model_choose:
            raise InvalidRequest(
                'tool_choice "auto" needs --enable-auto-tool-choice and --tool-call-parser; without them, '
                'use "required", "none" or a tool\'s name.',
                "tool_choice",
            )
        is_narrowed = len(tools) < len(offered) or any(tool.strict for tool in tools.values())
        return Calling(
            tools=tools,
            form=self._form,
            rest="nothing" if mode != "auto" else "format" if has_format else "text",
            is_enforced=mode != "auto" or has_format or is_narrowed,
            is_single=mode == "named" or not options.parallel_tool_calls,
        )

    def _thinking(
        self, prompt: Tokens, options: Options, demands: Demands, *, is_parsed: bool
    ) -> Thinking | None:
        """How to follow the answer's thinking. None if it has none, or if nobody is to follow it."""
        recipe, calling, budget = demands.grammar.spec, demands.calling, _budget(options)
        # With no parser, thinking would come out as text, and so a grammar binds from the first token.
        is_followed = self._parses_reasoning or (budget is not None and not recipe)
        if not is_followed or not self._think_marks:
            return None
        opener, closer = self._think_marks
        ends = self._tokenizer.special_ids | {opener, closer}  # only the prompt's last turn counts
        last = next((token for token in reversed(prompt) if token in ends), None)
        if last == closer or (recipe and not is_parsed and last != opener):
            return None
        return Thinking(
            opener,
            closer,
            is_open=last == opener,
            call=self._call_mark if calling and calling.form != "bare" else None,
            gap=tuple(self._tokenizer.encode(GAP, add_special_tokens=False)) if recipe else (),
            budget=budget,
        )

    def _bad_words(self, options: Options, stops: frozenset[int]) -> tuple[Tokens, ...]:
        """A word is barred as it is tokenized at the start of a text, and after a space."""
        if not options.bad_words:
            return ()
        if sum(map(len, options.bad_words)) > MAX_BAD_WORDS_CHARS:
            raise InvalidRequest(
                f"bad_words has more than {MAX_BAD_WORDS_CHARS} characters in all.", "bad_words"
            )
        check_text(options.bad_words, "bad_words")
        words = set()
        for word in options.bad_words:
            bare = word.lstrip() or word
            words |= {
                tuple(self._tokenizer.encode(text, add_special_tokens=False)) for text in (bare, f" {bare}")
            }
        kept = sorted(word for word in words if word and max(word) < self._vocab_size)
        barred = {word[-1] for word in kept} | (stops if options.min_tokens else set())
        if all(token in barred for token in options.allowed_token_ids or range(self._vocab_size)):
            raise InvalidRequest("bad_words may leave no token to pick.", "bad_words")
        return tuple(kept)


def _budget(options: Options) -> int | None:
    budget = options.thinking_token_budget
    return None if budget is None or budget < 0 else min(budget, 2**31)
