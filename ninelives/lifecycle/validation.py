"""Validates every request. Whatever passes can be encoded, fits the pool, and always has a token to pick."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import msgspec

from ninelives.config.resolve import Deployment
from ninelives.errors import InvalidRequest
from ninelives.lifecycle.adapters import AdapterRegistry, LoraAdapter
from ninelives.lifecycle.constraints import ConstraintBuilder
from ninelives.lifecycle.media import ChatMedia
from ninelives.lifecycle.options import (
    MAX_COPIED_TOKENS,
    MAX_LOGPROB_VALUES,
    MAX_STOPS_CHARS,
    MAX_TOTAL_SPEC_CHARS,
    Options,
    check_combinations,
    for_token_ids,
    model_defaults,
    read_options,
    suppressed_tokens,
)
from ninelives.lifecycle.pooling import Piece, PoolingInputs
from ninelives.lifecycle.prompts import (
    PromptProcessor,
    Tokens,
    check_text,
    check_token_ids,
)
from ninelives.lifecycle.results import Rendered
from ninelives.lifecycle.sampling import MAX_BIAS, read_sampling, sample_seed, with_grammar
from ninelives.messages.media import MediaSpan, Pixels
from ninelives.messages.requests import Hints
from ninelives.messages.steps import Sampling
from ninelives.text.clock import read_local_time_s
from ninelives.text.harmony.splitter import HarmonyConfig
from ninelives.text.pooling import PoolingTokenizer
from ninelives.text.splitter import SplitterConfig
from ninelives.text.tokenizer import Tokenizer
from ninelives.text.tools import read_tools

_NO_HINTS = Hints()
_NO_MEDIA = ChatMedia()
_NO_SAMPLING = Sampling()


@dataclass(frozen=True, slots=True)
class ValidRequest:
    """One choice of one prompt. Only a Validator makes these, and the engine takes nothing else."""

    prompt: tuple[int, ...]
    sample: int  # which of the prompt's n
    max_tokens: int
    sampling: Sampling
    eos_token_ids: frozenset[int]  # the stop tokens that the model brought
    stops: tuple[str, ...]  # sorted
    include_stop: bool
    skip_special_tokens: bool
    priority: int
    salt: str
    hints: Hints
    samples: int = 1  # the prompt's n
    label: str = ""  # the client's own id for the call
    trace_headers: tuple[tuple[str, str], ...] = ()
    session: str = ""
    replica: int | None = None
    group: int = 0  # of calls that the scheduler takes for one, as it does the items of a list
    splitter_config: SplitterConfig | HarmonyConfig | None = None  # None if the output is all text
    local_time_s: int | None = None  # that a chat's template was given
    media: tuple[MediaSpan, ...] = ()
    pixels: Pixels | None = None  # of those
    files: tuple[bytes, ...] = ()  # as in `RequestRecord`, and so is the next
    media_fingerprint: str = ""
    pair_start: int = 0  # as in `Opening`
    adapter: LoraAdapter | None = None

    @property
    def grammar_spec(self) -> str:
        """The grammar sandbox must accept it before a worker sees it."""
        return self.sampling.grammar.spec if self.sampling.grammar else ""

    @property
    def adapter_digest(self) -> str:
        return self.adapter.digest if self.adapter else ""

    @property
    def min_tokens(self) -> int:
        return (self.sampling.grammar or self.sampling).min_tokens

    @property
    def listed_tokens(self) -> int:
        sampling = self.sampling
        words = sampling.grammar.bad_words if sampling.grammar else ()
        channels = sampling.grammar and sampling.grammar.channels
        headers = [header.tokens for header in channels.headers] if channels else []
        listed = (sampling.allowed_token_ids, sampling.stop_token_ids, sampling.logit_bias)
        return sum(map(len, (*listed, *words, *headers)))


class Validator:
    """Knows the model, and raises InvalidRequest for what it cannot run.

    It changes no state but its source of seeds, so it may run in a thread.
    """

    def __init__(self, deployment: Deployment, tokenizer: Tokenizer, generation: Mapping[str, Any]) -> None:
        self._prompts = PromptProcessor(deployment, tokenizer)
        self._constraints = ConstraintBuilder(deployment, tokenizer)
        self.adapters = AdapterRegistry(deployment)
        self.media_fingerprint = deployment.media.processing.fingerprint if deployment.media else ""
        self._capacity = deployment.capacity
        self._max_length = deployment.worker.max_length
        self._vocab_size = deployment.worker.model.vocab_size
        self._max_logprobs = deployment.settings.max_logprobs
        self.replicas = deployment.settings.data_parallel_size
        self._seeds = random.Random(deployment.settings.seed)
        ends = (*generation.get("eos_token_id", ()), *self._constraints.format_stops)
        self._eos = frozenset(i for i in ends if isinstance(i, int) and 0 <= i < self._vocab_size)
        self._defaults = model_defaults(generation)
        self._bias = {i: -MAX_BIAS for i in suppressed_tokens(generation) if 0 <= i < self._vocab_size}
        self._output_limit = generation.get("output_limit")
        pooling = deployment.worker.model.pooling
        self.pooling = pooling and PoolingInputs(deployment, pooling, cast(PoolingTokenizer, tokenizer))

    def completion(self, prompt: object, values: Mapping[str, Any]) -> list[ValidRequest]:
        """`prompt` is a text, a list of token ids, or a list of either. A pooling model takes a `Piece`."""
        if self.pooling and isinstance(prompt, Piece):
            return self._pooled(self.pooling, prompt, values)
        options = self._options(values)
        return self._choices(self._prompts.batch(prompt, options), options)

    def chat(
        self,
        messages: object,
        values: Mapping[str, Any],
        local_time_s: int | None = None,
        media: ChatMedia = _NO_MEDIA,
    ) -> list[ValidRequest]:
        """A call that was begun elsewhere brings its time, as a template may write the date."""
        options = self._options(values, is_chat=True)
        local_time_s = read_local_time_s() if local_time_s is None else local_time_s
        prompt, spans, hints = self._prompts.chat(messages, media.items, options, local_time_s)
        choices = self._choices([prompt], options, hints, local_time_s)
        if not media.items:
            return choices
        pixels = {one.digest: one.pixels for item in media.items for one in item.inputs}
        files, processor = media.files, self.media_fingerprint
        return [
            replace(choice, media=spans, pixels=pixels, files=files, media_fingerprint=processor)
            for choice in choices
        ]

    def tokenize(self, text: object, add_special_tokens: object) -> list[int]:
        options = read_options({"add_special_tokens": add_special_tokens})
        return self._prompts.tokenize(text, "prompt", options.add_special_tokens is not False)

    def tokenize_chat(
        self, messages: object, values: Mapping[str, Any], media: ChatMedia = _NO_MEDIA
    ) -> list[int]:
        options = read_options(values)
        read_tools(options.tools)
        return self._prompts.tokenize_chat(messages, media.items, options)

    def rendered(
        self, valids: Sequence[ValidRequest], values: Mapping[str, Any], *, is_chat: bool
    ) -> list[Rendered]:
        """Describe the call that made `valids` by its token ids, and the options that matter."""
        if valids[0].media:
            raise InvalidRequest(
                "Token ids cannot stand for an image; send these messages as a chat.", "messages"
            )
        options = for_token_ids(self._options(values, is_chat=is_chat))
        first_samples = (valid for valid in valids if valid.sample == 0)
        return [
            Rendered(list(valid.prompt), options | {"max_tokens": valid.max_tokens})
            for valid in first_samples
        ]

    def check_arguments(self, count: int) -> None:
        """Each argument of an earlier tool call takes tokens, and a template is slow to write them out."""
        if count > self._max_length:
            raise self.too_long(count)

    def too_long(self, least_tokens: int) -> InvalidRequest:
        return self._prompts.at_least_too_long(least_tokens)

    def check_token_ids(self, token_ids: object, field: str) -> None:
        if not isinstance(token_ids, Sequence):
            raise InvalidRequest(f"{field} must be a list of token ids.", field)
        check_token_ids(token_ids, self._vocab_size, field)

    def _options(self, values: Mapping[str, Any], *, is_chat: bool = False) -> Options:
        if self.pooling:
            uses = "embed, score or rerank" if self.pooling.pooling.task == "embed" else "score or rerank"
            raise InvalidRequest(
                f"This is a pooling model, which generates nothing; {uses} with it.", "model"
            )
        given = {name: value for name, value in values.items() if value is not None}
        options = read_options(self._defaults | {"parse_reasoning": is_chat or None} | given)
        check_combinations(options)
        self._check_routing(options)
        return options

    def _check_routing(self, options: Options) -> None:
        if (options.data_parallel_rank or 0) >= self.replicas:
            raise InvalidRequest(f"data_parallel_rank must be below {self.replicas}.", "data_parallel_rank")
        for field in ("cache_salt", "request_id", "session_id"):
            check_text([getattr(options, field)], field)

    def _pooled(self, inputs: PoolingInputs, piece: Piece, values: Mapping[str, Any]) -> list[ValidRequest]:
        options = inputs.options(values)
        self._check_routing(shared := options.shared)
        return [
            ValidRequest(
                prompt=tuple(tokens),
                sample=0,
                max_tokens=0,
                sampling=_NO_SAMPLING,
                eos_token_ids=self._eos,
                stops=(),
                include_stop=False,
                skip_special_tokens=True,
                priority=shared.priority,
                salt=shared.cache_salt,
                hints=_NO_HINTS,
                label=shared.request_id,
                trace_headers=tuple(shared.trace_headers.items()),
                session=shared.session_id,
                replica=shared.data_parallel_rank,
                pair_start=pair_start,
            )
            for tokens, pair_start in inputs.read(piece, options)
        ]

    def _choices(
        self,
        prompts: Sequence[Tokens],
        options: Options,
        hints: Hints = _NO_HINTS,
        local_time_s: int | None = None,
    ) -> list[ValidRequest]:
        stops = _stop_strings(options)
        adapter = self.adapters.find(options.adapter) if options.adapter else None
        constraints = self._constraints.for_call(options, self._eos.union(options.stop_token_ids))
        eos = frozenset() if options.ignore_eos and not constraints.grammar.spec else self._eos
        biased = msgspec.structs.replace(options, logit_bias=self._bias | options.logit_bias)
        common = read_sampling(biased, eos, self._vocab_size, self._max_logprobs)
        choices: list[ValidRequest] = []
        for prompt in prompts:
            grammar, splitter_config = self._constraints.for_prompt(prompt, options, constraints)
            sampling = with_grammar(common, grammar, options) if grammar else common
            max_tokens = self._max_tokens(len(prompt), options)
            choices += (
                ValidRequest(
                    prompt=prompt,
                    sample=sample,
                    max_tokens=max_tokens,
                    sampling=msgspec.structs.replace(sampling, seed=self._seed(options.seed, sample)),
                    eos_token_ids=eos,
                    stops=stops,
                    include_stop=options.include_stop_str_in_output,
                    skip_special_tokens=options.skip_special_tokens,
                    priority=options.priority,
                    salt=options.cache_salt,
                    hints=hints,
                    samples=options.n,
                    label=options.request_id,
                    trace_headers=tuple(options.trace_headers.items()),
                    session=options.session_id,
                    replica=options.data_parallel_rank,
                    splitter_config=splitter_config,
                    local_time_s=local_time_s,
                    adapter=adapter,
                )
                for sample in range(options.n)
            )
        _check_logprob_values(choices, common)
        _check_copies(choices)
        return choices

    def _max_tokens(self, prompt_length: int, options: Options) -> int:
        """Clamp it to the room that the prompt leaves, and refuse a prompt that leaves none."""
        room = self._max_length - prompt_length
        max_tokens = room if options.max_tokens is None else min(room, options.max_tokens)
        max_tokens = min(max_tokens, self._output_limit or max_tokens)
        length = prompt_length + max(max_tokens, 1)
        if (room == 0 and options.max_tokens != 0) or length > self._capacity.longest_log:
            remark = " The reply needs one token."
            raise self._prompts.too_long(prompt_length, remark, maximum=self._max_length - 1)
        if options.min_tokens > max_tokens:
            raise InvalidRequest(
                f"min_tokens is more than the {max_tokens} that the reply may have.", "min_tokens"
            )
        return max_tokens

    def draw_seed(self) -> int:
        return self._seeds.getrandbits(64)

    def _seed(self, seed: int | None, sample: int) -> int:
        return self.draw_seed() if seed is None else sample_seed(seed, sample)


def _check_logprob_values(choices: Sequence[ValidRequest], sampling: Sampling) -> None:
    """The host keeps every value until the call ends, so a small request could ask for gigabytes."""
    for field, alternatives, positions in (
        ("logprobs", sampling.logprobs, sum(choice.max_tokens for choice in choices)),
        ("prompt_logprobs", sampling.prompt_logprobs, sum(len(choice.prompt) for choice in choices)),
    ):
        values = 0 if alternatives is None else positions * (1 + alternatives)
        if len(choices) > 1 and values > MAX_LOGPROB_VALUES:
            raise InvalidRequest(
                f"{field} asks for up to {values} values over {len(choices)} choices; the limit is "
                f"{MAX_LOGPROB_VALUES}. Ask for fewer alternatives, choices or tokens.",
                field,
            )


def _check_copies(choices: Sequence[ValidRequest]) -> None:
    """Each choice takes its own copy of these to the worker."""
    if (size := len(choices) * len(choices[0].grammar_spec)) > MAX_TOTAL_SPEC_CHARS:
        raise InvalidRequest(
            f"The grammar has {size} characters over the prompts and n; the limit is {MAX_TOTAL_SPEC_CHARS}.",
            "n",
        )
    if (size := len(choices) * choices[0].listed_tokens) > MAX_COPIED_TOKENS:
        raise InvalidRequest(
            f"The options list {size} token ids over the prompts and n; the limit is {MAX_COPIED_TOKENS}.",
            "n",
        )


def _stop_strings(options: Options) -> tuple[str, ...]:
    stops = tuple(sorted({options.stop} if isinstance(options.stop, str) else set(options.stop)))
    if sum(map(len, stops)) > MAX_STOPS_CHARS:
        raise InvalidRequest(f"stop has more than {MAX_STOPS_CHARS} characters in all.", "stop")
    check_text(stops, "stop")
    return stops
