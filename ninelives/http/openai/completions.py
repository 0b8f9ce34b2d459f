"""POST /v1/completions"""

import codecs
from collections.abc import Iterator, Sequence

from ninelives import Choice, Delta, InvalidRequest, Logprob, Stream
from ninelives.config.fields import Natural
from ninelives.http.openai.call import Call, Json, value_of

DEFAULT_MAX_TOKENS = 16


class Offsets:
    """Where each token starts in a choice's text. The tokens that share a character share its offset."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._chars = 0

    def place(self, piece: bytes) -> int:
        start = self._chars
        self._chars += len(self._decoder.decode(piece))
        return start


class CompletionCall(Call):
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"

    def open(self) -> Stream:
        self._offsets: dict[int, Offsets] = {}  # for each choice begun
        self._top: int | None = self.field("logprobs", Natural, None)
        options = {"max_tokens": DEFAULT_MAX_TOKENS} | self.options | {"logprobs": self._top}
        if self.echo and (self._top is not None or options["max_tokens"] == 0):
            options["prompt_logprobs"] = max(self._top or 0, self.prompt_logprobs or 0)
        self._stream = self.engine.stream(self.body.get("prompt", ""), **options)
        return self._stream

    def keep_echo(self) -> None:
        given = self.body.get("prompt", "")
        self._prompts = given if isinstance(given, list) and not isinstance(given[0], int) else [given]

    def in_own_terms(self, error: InvalidRequest) -> InvalidRequest:
        if error.param == "prompt_logprobs" and self.prompt_logprobs is None:
            return InvalidRequest(str(error).replace("prompt_logprobs", "logprobs"), "logprobs")
        return error

    def whole(self, choice: Choice) -> Json:
        return self._choice(choice, choice.prompt_token_ids) | {"prompt_logprobs": self.scored_prompt(choice)}

    def parts(self, delta: Delta, stream: Stream) -> Iterator[tuple[Json, Json]]:
        is_first = delta.index not in self._offsets
        if is_first or delta.text or delta.finish_reason or self._top is not None or self.shows_token_ids:
            yield self._choice(delta, stream.prompt_token_ids[delta.index] if is_first else ()), {}

    def _choice(self, delta: Delta, prompt: Sequence[int]) -> Json:
        """`prompt` is given with a choice's first delta, and empty after it."""
        echoed = self._prompt_text(delta.index, prompt) if self.echo and prompt else ""
        if prompt:
            self._offsets[delta.index] = Offsets()
        return self.ending(delta) | {
            "text": echoed + delta.text,
            "logprobs": None if self._top is None else self._logprobs(delta, prompt),
            "prompt_token_ids": prompt if prompt and self.shows_token_ids else None,
        }

    def _prompt_text(self, index: int, token_ids: Sequence[int]) -> str:
        given = self._prompts[index // self.options.get("n", 1)]
        return given if isinstance(given, str) else self.engine.detokenize(token_ids)

    def _logprobs(self, delta: Delta, prompt: Sequence[int]) -> Json:
        entries = delta.prompt_logprobs + delta.logprobs if self.echo else delta.logprobs
        values: list[float | None] = [value_of(entry) for entry in entries]
        tops: list[dict[str, float] | None] = [self._alternatives(entry) for entry in entries]
        if self.echo and prompt:  # nothing comes before the first token, so it has no score
            first = Logprob(prompt[0], self._stream.piece(prompt[0]), 0.0, 1)
            entries, values, tops = [first, *entries], [None, *values], [None, *tops]
        offsets = [self._offsets[delta.index].place(entry.piece) for entry in entries]
        tokens = [self.spell(entry) for entry in entries]
        return {"tokens": tokens, "token_logprobs": values, "top_logprobs": tops, "text_offset": offsets}

    def _alternatives(self, entry: Logprob) -> dict[str, float]:
        """Parts of characters all read as U+FFFD. The likeliest of them keeps that key."""
        alternatives: dict[str, float] = {}
        for one in (*entry.top[: self._top], entry):
            alternatives.setdefault(self.spell(one), value_of(one))
        return alternatives
