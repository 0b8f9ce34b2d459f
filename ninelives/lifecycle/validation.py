"""The one gate. Whatever passes it can be encoded, fits the pool, and always has a token to pick."""

import hashlib
import random
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from ninelives.config.resolve import Deployment
from ninelives.errors import InvalidRequest, StartupError
from ninelives.lifecycle.options import (
    MAX_BATCH_SIZE,
    MAX_CHOICES,
    MAX_LOGPROB_VALUES,
    MAX_STOPS_CHARS,
    Options,
    read_options,
)
from ninelives.messages.requests import Hints
from ninelives.messages.steps import Sampling
from ninelives.text.anchor import kept_by_later_prompts, shared_length
from ninelives.text.chat import render_chat
from ninelives.text.tokenizer import Tokenizer

MAX_BIAS = 100.0
_NO_HINTS = Hints()
MODEL_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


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

    @property
    def held_values(self) -> int:
        """A measure of the memory that it holds while it waits. A prompt's other samples share it."""
        sampling = self.sampling
        lists = (self.prompt, sampling.allowed_token_ids, sampling.stop_token_ids, sampling.logit_bias)
        return 0 if self.sample else sum(map(len, lists))


class Validator:
    """Knows the model. It changes no state but its source of seeds, so it may run in a thread."""

    def __init__(self, deployment: Deployment, tokenizer: Tokenizer, generation: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._capacity = deployment.capacity
        self._needs_hints = deployment.capacity.num_slots > 0 and deployment.settings.enable_prefix_caching
        self._max_length = deployment.worker.max_length
        self._vocab_size = deployment.worker.model.vocab_size
        self._max_logprobs = deployment.settings.max_logprobs
        self._replicas = deployment.settings.data_parallel_size
        self._seeds = random.Random(deployment.settings.seed)
        ends = generation.get("eos_token_id", ())
        self._eos = frozenset(i for i in ends if isinstance(i, int) and 0 <= i < self._vocab_size)
        self._defaults = {name: generation.get(name) for name in MODEL_DEFAULTS}
        self._defaults["max_tokens"] = generation.get("max_new_tokens")
        try:
            read_options(self._defaults)
        except InvalidRequest as error:
            raise StartupError(f"generation_config.json cannot be used: {error}") from None

    def completion(self, prompt: object, values: Mapping[str, Any]) -> list[ValidRequest]:
        """`prompt` is a text, a list of token ids, or a list of either."""
        options = self._options(values)
        is_batch = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], str | list | tuple)
        prompts = prompt if is_batch and isinstance(prompt, list | tuple) else [prompt]
        if len(prompts) * options.n > MAX_CHOICES:
            raise InvalidRequest(
                f"prompt and n make {len(prompts) * options.n} choices; the limit is {MAX_CHOICES}.", "prompt"
            )
        return self._choices(self._batch(prompts, options.add_special_tokens is not False), options)

    def chat(self, messages: object, values: Mapping[str, Any]) -> list[ValidRequest]:
        options = self._options(values)
        text = render_chat(
            self._tokenizer.template,
            messages,
            add_generation_prompt=options.add_generation_prompt,
            continue_final_message=options.continue_final_message,
            variables=options.chat_template_kwargs,
        )
        special = bool(options.add_special_tokens)
        prompt = self._tokens(text, "messages", special)
        if not self._needs_hints:
            return self._choices([prompt], options)
        starts = kept_by_later_prompts(self._tokenizer.template, messages, text, options.chat_template_kwargs)
        encoded = (tuple(self._tokenizer.encode(start, add_special_tokens=special)) for start in starts)
        return self._choices([prompt], options, Hints(*(shared_length(prompt, start) for start in encoded)))

    def _options(self, values: Mapping[str, Any]) -> Options:
        options = read_options(self._defaults | {name: v for name, v in values.items() if v is not None})
        if options.max_tokens == 0 and options.prompt_logprobs is None:
            raise InvalidRequest("max_tokens must be at least 1, unless the prompt is scored.", "max_tokens")
        if options.max_tokens is not None and options.min_tokens > options.max_tokens:
            raise InvalidRequest("min_tokens is more than max_tokens.", "min_tokens")
        if options.seed is not None and not -(2**63) <= options.seed < 2**64:
            raise InvalidRequest("seed must fit in 64 bits.", "seed")
        if (options.data_parallel_rank or 0) >= self._replicas:
            raise InvalidRequest(f"data_parallel_rank must be below {self._replicas}.", "data_parallel_rank")
        return options

    def _batch(self, prompts: Sequence[object], add_special_tokens: bool) -> Iterator[tuple[int, ...]]:
        sizes = [len(one) if isinstance(one, str | list | tuple) else 0 for one in prompts]
        if len(prompts) > 1 and sum(sizes) > MAX_BATCH_SIZE:
            raise InvalidRequest(
                f"prompt lists {sum(sizes)} characters and token ids; the limit is {MAX_BATCH_SIZE}.",
                "prompt",
            )
        # A refusal need not wait for tokenizing: first what is cheap to check, then the longest texts.
        order = sorted(
            range(len(prompts)), key=lambda i: (sizes[i] > 0 and isinstance(prompts[i], str), -sizes[i])
        )
        tokens = {i: self._tokens(prompts[i], "prompt", add_special_tokens) for i in order}
        yield from (tokens[i] for i in range(len(prompts)))

    def _tokens(self, prompt: object, field: str, add_special_tokens: bool) -> tuple[int, ...]:
        if isinstance(prompt, str):
            _check_text([prompt], field)
            if self._tokenizer.surely_exceeds(prompt, self._max_length):
                raise self._too_long(self._max_length + 1, " That count is a lower bound.")
            prompt = self._tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
        if not isinstance(prompt, list | tuple):
            raise InvalidRequest(f"{field} must be a text, a list of token ids, or a list of either.", field)
        if not prompt:
            raise InvalidRequest(f"{field} is empty.", field)
        if len(prompt) > self._max_length:
            raise self._too_long(len(prompt))
        self.check_token_ids(prompt, field)
        return tuple(prompt)

    def check_token_ids(self, token_ids: Collection[Any], field: str) -> None:
        if token_ids and (
            set(map(type, token_ids)) != {int} or min(token_ids) < 0 or max(token_ids) >= self._vocab_size
        ):
            raise InvalidRequest(f"{field} must hold token ids from 0 to {self._vocab_size - 1}.", field)

    def _too_long(self, length: int, remark: str = "", *, maximum: int | None = None) -> InvalidRequest:
        # LiteLLM, langchain and Claude Code each recognise one part of this wording.
        return InvalidRequest(
            f"This model's maximum context length is {self._max_length} tokens. "
            f"The prompt is too long: {length} tokens > {maximum or self._max_length} maximum.{remark}",
            "input_tokens",
        )

    def _choices(
        self, prompts: Iterable[tuple[int, ...]], options: Options, hints: Hints = _NO_HINTS
    ) -> list[ValidRequest]:
        eos = frozenset() if options.ignore_eos else self._eos
        sampling = self._sampling(options, eos)
        stops = tuple(sorted({options.stop} if isinstance(options.stop, str) else set(options.stop)))
        if sum(map(len, stops)) > MAX_STOPS_CHARS:
            raise InvalidRequest(f"stop has more than {MAX_STOPS_CHARS} characters in all.", "stop")
        _check_text(stops, "stop")
        for field in ("cache_salt", "request_id", "session_id"):
            _check_text([getattr(options, field)], field)
        choices = [
            ValidRequest(
                prompt=prompt,
                sample=sample,
                max_tokens=self._max_tokens(len(prompt), options),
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
            )
            for prompt in prompts
            for sample in range(options.n)
        ]
        _check_logprob_values(choices, sampling)
        return choices

    def _max_tokens(self, prompt_length: int, options: Options) -> int:
        room = self._max_length - prompt_length
        max_tokens = room if options.max_tokens is None else min(room, options.max_tokens)
        peak = self._capacity.peak_pages(prompt_length + max(max_tokens, 1))
        if (room == 0 and options.max_tokens != 0) or peak > self._capacity.num_pages:
            raise self._too_long(prompt_length, " The reply needs one token.", maximum=self._max_length - 1)
        if options.min_tokens > max_tokens:
            raise InvalidRequest(f"min_tokens is more than the {room} that the context allows.", "min_tokens")
        return max_tokens

    def _sampling(self, options: Options, eos: frozenset[int]) -> Sampling:
        for field in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            self.check_token_ids(getattr(options, field) or (), field)
        stop_ids = eos.union(options.stop_token_ids)
        allowed = set(options.allowed_token_ids or ())
        if options.min_tokens and (allowed <= stop_ids if allowed else len(stop_ids) == self._vocab_size):
            raise InvalidRequest("min_tokens leaves no token to pick: each allowed one stops.", "min_tokens")
        return Sampling(
            temperature=options.temperature,
            top_k=options.top_k if 0 < options.top_k < self._vocab_size else 0,
            top_p=options.top_p,
            min_p=options.min_p,
            repetition_penalty=options.repetition_penalty,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            logit_bias=tuple((i, max(-MAX_BIAS, min(b, MAX_BIAS))) for i, b in options.logit_bias.items()),
            allowed_token_ids=tuple(sorted(allowed)),
            stop_token_ids=tuple(sorted(stop_ids)),
            min_tokens=options.min_tokens,
            logprobs=self._alternatives(options.logprobs, "logprobs"),
            prompt_logprobs=self._alternatives(options.prompt_logprobs, "prompt_logprobs"),
        )

    def _alternatives(self, count: int | None, field: str) -> int | None:
        if count is not None and count > self._max_logprobs:
            raise InvalidRequest(
                f"{field} is over the limit of {self._max_logprobs} (--max-logprobs).", field
            )
        return count and min(count, self._vocab_size)

    def _seed(self, seed: int | None, sample: int) -> int:
        if seed is None:
            return self._seeds.getrandbits(64)
        return sample_seed(seed, sample)


def sample_seed(seed: int, sample: int) -> int:
    """The key of one of a prompt's n samples."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {sample}".encode(), digest_size=8).digest())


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


def _check_text(texts: Sequence[str], field: str) -> None:
    try:
        for text in texts:
            if not text.isascii():
                text.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(f"{field} holds a lone surrogate, which is not text.", field) from None
