"""POST /v1/completions"""

import asyncio
import codecs
import sys
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from ninelives import Choice, Delta, Logprob, Stream
from ninelives.config.fields import Natural
from ninelives.http.endpoint import Answer, Call, endpoint
from ninelives.http.fields import Json, doc
from ninelives.http.logprobs import finite_value, prompt_logprob_entries, token_string
from ninelives.http.openai.common import OpenAIBody, OpenAIReply
from ninelives.http.openai.tokens import text_of

DEFAULT_MAX_TOKENS = 16


class CompletionBody(OpenAIBody, kw_only=True):
    prompt: Annotated[
        str | list[int | str | list[int]], doc("A text, token ids, or a list of either.", "Once upon")
    ]
    logprobs: Annotated[Natural | None, doc("Score each token, with this many alternatives.")] = None

    @property
    def unchecked_prompt(self) -> Any:
        """The prompt with its type erased.

        The engine itself refuses a list that mixes token ids with prompts.
        """
        return self.prompt

    @property
    def prompts(self) -> list[Any]:
        prompt = self.prompt
        return prompt if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else [prompt]

    def options(self, passed: Json) -> Json:
        options: Json = {
            "max_tokens": DEFAULT_MAX_TOKENS,
            **super().options(passed),
            "logprobs": self.logprobs,
        }
        if self.echo and (self.logprobs is not None or options["max_tokens"] == 0):
            options["prompt_logprobs"] = max(self.logprobs or 0, self.prompt_logprobs or 0)
        return options

    def client_field_names(self) -> dict[str, str]:
        implied = {"prompt_logprobs": "logprobs"} if self.prompt_logprobs is None else {}
        return super().client_field_names() | implied


@endpoint(CompletionBody)
async def complete(call: Call, body: CompletionBody, passed: Json) -> Answer:
    """Continue a prompt, or score it."""
    stream = await call.enter(call.engine.stream(body.unchecked_prompt, **body.options(passed)))
    is_cut = "truncate_prompt_tokens" in passed
    echoes = await _echoes(call, body.prompts, stream, is_cut) if body.echo else []
    return CompletionReply(call, body, stream, echoes).send


async def _echoes(call: Call, prompts: list[Any], stream: Stream, is_cut: bool) -> list[str]:
    """The prompt of each choice as text. A prompt is decoded once, however many samples it has."""
    token_ids, echoes = stream.prompt_token_ids, list[str]()
    samples = len(token_ids) // len(prompts)
    for prompt, ids in zip(prompts, token_ids[::samples], strict=True):
        text = prompt if isinstance(prompt, str) and not is_cut else await text_of(call, ids)
        await call.hold(0 if text is prompt else 4 * sys.getsizeof(text))  # and its copies in a reply
        echoes += [text] * samples
        await asyncio.sleep(0)
    return echoes


class Offsets:
    """Where each token starts in a choice's text. The tokens that share a character share its offset."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._chars = 0

    def place(self, piece: bytes) -> int:
        start = self._chars
        self._chars += len(self._decoder.decode(piece))
        return start


class CompletionReply(OpenAIReply):
    id_prefix = "cmpl-"
    reply_object = chunk_object = "text_completion"

    def __init__(self, call: Call, body: CompletionBody, stream: Stream, echoes: list[str]) -> None:
        super().__init__(call, body, stream)
        self._echo = body.echo
        self._top = body.logprobs
        self._echoes = echoes
        self._offsets: dict[int, Offsets] = {}  # for each choice begun

    def full_choice(self, choice: Choice) -> Json:
        scores = prompt_logprob_entries(choice, self.prompt_logprobs)
        return self._choice(choice, choice.prompt_token_ids) | {"prompt_logprobs": scores}

    def chunk_choices(self, delta: Delta) -> Iterator[tuple[Json, Json]]:
        is_first = delta.index not in self._offsets
        if is_first or delta.text or delta.finish_reason or self._top is not None or self.shows_token_ids:
            yield self._choice(delta, self.stream.prompt_token_ids[delta.index] if is_first else ()), {}

    def _choice(self, delta: Delta, prompt: Sequence[int]) -> Json:
        """`prompt` is given with a choice's first delta, and empty after it."""
        echoed = self._echoes[delta.index] if self._echo and prompt else ""
        if prompt:
            self._offsets[delta.index] = Offsets()
        return self.common_fields(delta) | {
            "text": echoed + delta.text,
            "logprobs": None if self._top is None else self._logprobs(delta, prompt),
            "prompt_token_ids": prompt if prompt and self.shows_token_ids else None,
        }

    def _logprobs(self, delta: Delta, prompt: Sequence[int]) -> Json:
        entries = delta.prompt_logprobs + delta.logprobs if self._echo else delta.logprobs
        values: list[float | None] = [finite_value(entry) for entry in entries]
        tops: list[dict[str, float] | None] = [self._alternatives(entry) for entry in entries]
        if self._echo and prompt:  # nothing comes before the first token, so it has no score
            first = Logprob(prompt[0], self.stream.piece(prompt[0]), 0.0, 1)
            entries, values, tops = [first, *entries], [None, *values], [None, *tops]
        offsets = [self._offsets[delta.index].place(entry.piece) for entry in entries]
        tokens = [token_string(entry, self.tokens_as_ids) for entry in entries]
        return {"tokens": tokens, "token_logprobs": values, "top_logprobs": tops, "text_offset": offsets}

    def _alternatives(self, entry: Logprob) -> dict[str, float]:
        """Parts of characters all read as U+FFFD. The likeliest of them keeps that key."""
        alternatives: dict[str, float] = {}
        for one in (*entry.top[: self._top], entry):
            alternatives.setdefault(token_string(one, self.tokens_as_ids), finite_value(one))
        return alternatives
