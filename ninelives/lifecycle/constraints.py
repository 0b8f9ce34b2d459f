"""Turns a call's tools, format and thinking options into the worker's grammar and the host's parsers."""

from functools import partial
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from ninelives.config.resolve import Deployment
from ninelives.errors import InvalidRequest
from ninelives.lifecycle.harmony import Harmony
from ninelives.lifecycle.options import MAX_BAD_WORDS_CHARS, Options
from ninelives.lifecycle.prompts import Tokens, check_text
from ninelives.messages.grammar import Grammar, MessageHeader, Thinking
from ninelives.parsers.base import ToolCallConfig
from ninelives.parsers.harmony import MARKERS, HarmonyReasoningParser, HarmonyToolParser
from ninelives.parsers.registry import find_reasoning_parser, tool_parser_class
from ninelives.text.grammars.spec import GrammarSpec, read_structured_outputs, write_grammar_spec
from ninelives.text.harmony.splitter import HarmonyConfig
from ninelives.text.splitter import SplitterConfig
from ninelives.text.tokenizer import Tokenizer
from ninelives.text.tools import read_choice, read_tools


class CallConstraints(NamedTuple):
    """The part of a call that is the same for all its prompts."""

    grammar: Grammar
    tool_config: ToolCallConfig | None
    size_chars: int  # of the tools and the format
    headers: tuple[MessageHeader, ...] = ()  # that an output in Harmony may have


class ConstraintBuilder:
    """The part of validation that reads a call's tools, format, thinking and bad words."""

    def __init__(self, deployment: Deployment, tokenizer: Tokenizer) -> None:
        settings, size = deployment.settings, deployment.worker.model.vocab_size
        self._tokenizer = tokenizer
        self._vocab_size = size
        self._tool_parser = settings.tool_call_parser
        self._allows_auto_tool_choice = settings.enable_auto_tool_choice
        self._parses_reasoning = settings.reasoning_parser is not None
        token_ids_of = partial(tokenizer.token_ids_of, size)
        self._reasoning_parser = find_reasoning_parser(settings.reasoning_parser, token_ids_of)
        self._harmony: Harmony | None = None
        if isinstance(self._reasoning_parser, HarmonyReasoningParser):
            self._reasoning_parser, name = None, HarmonyToolParser.names[0]
            if self._tool_parser in (None, name) and (ids := token_ids_of(*MARKERS)):
                self._harmony, self._tool_parser = Harmony(tokenizer, ids), name
        calls = tool_parser_class(self._tool_parser)
        self._call_id, self._call_end_id = (
            next(iter(token_ids_of(marker)), None) if marker else None
            for marker in (calls.opener, calls.closer)
        )

    @property
    def format_stops(self) -> frozenset[int]:
        """The tokens that end an output, though the model's generation config may not list them."""
        return self._harmony.stops if self._harmony else frozenset()

    def for_call(self, options: Options, stops: frozenset[int]) -> CallConstraints:
        """`stops` holds the end-of-text tokens even under `ignore_eos`: a grammar must be able to end."""
        structured_outputs = read_structured_outputs(options.structured_outputs)
        tool_config = self._tool_config(options, has_format=structured_outputs is not None)
        if tool_config and tool_config.other_content == "nothing":
            structured_outputs = None
        written = (
            write_grammar_spec(GrammarSpec(structured_outputs, tool_config))
            if structured_outputs or tool_config
            else ""
        )
        spec = written if structured_outputs or (tool_config and tool_config.is_enforced) else ""
        if spec and not stops:
            raise InvalidRequest(
                "A grammar needs a token to end on, and this model has none; set stop_token_ids.",
                "stop_token_ids",
            )
        has_budget = (self._reasoning_parser or self._harmony) and _budget(options) is not None
        if options.allowed_token_ids and (spec or has_budget):
            raise InvalidRequest(
                "allowed_token_ids cannot be combined with structured_outputs, enforced tools or "
                "thinking_token_budget, as that may leave no token to pick.",
                "allowed_token_ids",
            )
        headers = self._harmony.headers(tool_config, has_grammar=bool(spec)) if self._harmony else ()
        grammar = Grammar(spec, bad_words=self._bad_words(options, stops))
        return CallConstraints(grammar, tool_config, len(written), headers)

    def for_prompt(
        self, prompt: Tokens, options: Options, constraints: CallConstraints
    ) -> tuple[Grammar | None, SplitterConfig | HarmonyConfig | None]:
        """The worker's part and the host's, for one prompt. Each is None if it would have nothing to do."""
        if self._harmony:
            return self._for_harmony(self._harmony, prompt, options, constraints)
        grammar, tool_config = constraints.grammar, constraints.tool_config
        is_parsed = self._parses_reasoning and bool(options.parse_reasoning)
        thinking = self._thinking(prompt, options, constraints, is_parsed=is_parsed)
        if thinking and (grammar.spec or thinking.budget is not None):
            grammar = replace(grammar, thinking=thinking)
        # Calls are never parsed out of thinking, so tools set it apart even if the call did not ask for that.
        parsed = thinking if is_parsed or (tool_config and self._parses_reasoning) else None
        parser = self._reasoning_parser if self._parses_reasoning and not grammar.spec else None
        is_continued = options.continue_final_message and not (thinking and thinking.is_open)
        splitter_config = SplitterConfig(
            parsed,
            options.include_reasoning,
            tool_config,
            constraints.size_chars,
            thinking_markers=(parser.opener_id, parser.closer_id) if parser else None,
            prefill=self._begun_answer(prompt) if is_continued and not grammar.spec else "",
        )
        is_constrained = grammar.spec or grammar.thinking or grammar.bad_words
        return grammar if is_constrained else None, splitter_config if parsed or tool_config else None

    def _for_harmony(
        self, harmony: Harmony, prompt: Tokens, options: Options, constraints: CallConstraints
    ) -> tuple[Grammar | None, HarmonyConfig | None]:
        """Masks have a cost, so the worker steers only an output that must be kept from something."""
        grammar, tool_config, budget = constraints.grammar, constraints.tool_config, _budget(options)
        position = harmony.position_after(prompt)
        forbids_calls = not tool_config and bool(options.tools or options.tool_choice == "none")
        is_limited = position.skips_thinking or (forbids_calls and position.start != "text")
        if grammar.spec or budget is not None or (is_limited and not options.allowed_token_ids):
            grammar = replace(grammar, channels=harmony.channels(position, constraints.headers, budget))
        splitter_config = HarmonyConfig(
            harmony.markers,
            position.start,
            self._tokenizer.decode(position.header),
            options.include_reasoning,
            tool_config,
            constraints.size_chars,
        )
        is_split = (self._parses_reasoning and options.parse_reasoning) or tool_config or grammar.spec
        return (
            grammar if grammar.channels or grammar.bad_words else None,
            splitter_config if is_split else None,
        )

    def _begun_answer(self, prompt: Tokens) -> str:
        """The text of the prompt's last turn, after its thinking."""
        special, parser = self._tokenizer.special_ids, self._reasoning_parser
        closer = parser.closer_id if parser else None
        tail = list(takewhile(lambda token: token != closer and token not in special, reversed(prompt)))
        return self._tokenizer.decode(tail[::-1])

    def _tool_config(self, options: Options, *, has_format: bool) -> ToolCallConfig | None:
        offered = read_tools(options.tools) if options.tools else {}
        mode, tools = read_choice(options.tool_choice, offered)
        if mode == "none":
            return None
        if mode == "auto" and not self._allows_auto_tool_choice:
            raise InvalidRequest(
                'tool_choice "auto" is off, by --no-enable-auto-tool-choice or --tool-call-parser none; '
                'use "required", "none" or a tool\'s name.',
                "tool_choice",
            )
        is_restricted = len(tools) < len(offered) or any(
            one.strict or one.input_grammar for one in tools.values()
        )
        is_enforced = mode != "auto" or has_format or is_restricted
        is_single = mode == "named" or not options.parallel_tool_calls
        return ToolCallConfig(
            tools=tools,
            parser=self._tool_parser,
            other_content="nothing" if mode != "auto" else "format" if has_format else "text",
            is_enforced=is_enforced,
            is_single=is_single or (is_enforced and self._harmony is not None),  # its call ends the output
        )

    def _thinking(
        self, prompt: Tokens, options: Options, constraints: CallConstraints, *, is_parsed: bool
    ) -> Thinking | None:
        """How to follow the answer's thinking. None if it has none, or if nobody is to follow it."""
        spec, tool_config, budget = constraints.grammar.spec, constraints.tool_config, _budget(options)
        # With no parser, thinking would come out as text, and so a grammar binds from the first token.
        is_followed = self._parses_reasoning or (budget is not None and not spec)
        if not is_followed or not (parser := self._reasoning_parser):
            return None
        state = parser.state_after(prompt, self._tokenizer.special_ids, self._tokenizer.piece)
        empty = parser.write_reasoning("")
        if parser.label and not spec and self._tokenizer.decode(prompt[-len(empty) :]).endswith(empty):
            state = "unopened"  # Gemma may think though the prompt has an empty thinking
        if state == "closed" or (spec and not is_parsed and state != "open"):
            return None
        return Thinking(
            parser.opener_id,
            parser.closer_id,
            is_open=state == "open",
            call=self._call_id if tool_config else None,
            # A grammar allows no more thinking after a call.
            call_end=self._call_end_id if tool_config and not spec else None,
            gap=tuple(self._tokenizer.encode(parser.gap, add_special_tokens=False)) if spec else (),
            budget=budget,
            lead=parser.lead.encode(),
            label=parser.label.encode(),
        )

    def _bad_words(self, options: Options, stops: frozenset[int]) -> tuple[Tokens, ...]:
        """A word is banned as it is tokenized at the start of a text, and after a space."""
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
        banned = {word[-1] for word in kept} | (stops if options.min_tokens else set())
        if all(token in banned for token in options.allowed_token_ids or range(self._vocab_size)):
            raise InvalidRequest("bad_words may leave no token to pick.", "bad_words")
        return tuple(kept)


def _budget(options: Options) -> int | None:
    budget = options.thinking_token_budget
    return None if budget is None or budget < 0 else min(budget, 2**31)
