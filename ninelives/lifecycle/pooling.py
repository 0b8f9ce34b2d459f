"""Validates what a pooling model is given: texts, token ids or pairs, each of which becomes a request."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec

from ninelives.config.fields import read_field
from ninelives.config.resolve import Deployment
from ninelives.errors import InvalidRequest, TooLarge
from ninelives.lifecycle.options import MAX_TOKENIZED, Options, read_options
from ninelives.lifecycle.prompts import check_text, check_token_ids
from ninelives.specs.pooling import PoolingSpec
from ninelives.text.pooling import ALL_TOKENS, PROMPT_ROLE, Frame, Ids, PoolingTokenizer, Side, cut, cut_pair

MAX_INSTRUCTION_CHARS = 1 << 14
# Those of `Options` that apply, of which a pooling call truncates on the right by default.
SHARED_OPTIONS = (
    "truncate_prompt_tokens", "truncation_side", "add_special_tokens", "priority", "cache_salt", "request_id",
    "trace_headers", "session_id", "data_parallel_rank",
)  # fmt: skip
_OWN_OPTIONS: dict[str, Any] = {
    "dimensions": Annotated[int, msgspec.Meta(ge=1)] | None,
    "use_activation": bool | None,
    "instruction": Annotated[str, msgspec.Meta(max_length=MAX_INSTRUCTION_CHARS)] | None,
    "prompt_name": str | None,
}


class PoolingOptions(NamedTuple):
    """A call's options, with the model's defaults."""

    shared: Options
    dimensions: int | None
    use_activation: bool
    prompt: str


class Piece(NamedTuple):
    """Some of a call's inputs, unchecked. Pairs have a query for each."""

    inputs: Sequence[object]
    queries: Sequence[str]
    field: str
    first: int  # the index in the call's list of the first of them


class Input(NamedTuple):
    tokens: Ids
    pair_start: int = 0


class PoolingInputs:
    """It changes no state, so it may run in a thread. Everything raises InvalidRequest."""

    def __init__(self, deployment: Deployment, pooling: PoolingSpec, tokenizer: PoolingTokenizer) -> None:
        self.pooling = pooling
        self.width = pooling.width(deployment.worker.model.hidden_size)
        self._tokenizer = tokenizer
        self._vocab_size = deployment.worker.model.vocab_size
        self._max_length = min(deployment.worker.max_length, deployment.capacity.longest_log - 1)

    def options(self, values: Mapping[str, Any]) -> PoolingOptions:
        given, pooling = {name: value for name, value in values.items() if value is not None}, self.pooling
        if unknown := given.keys() - {*SHARED_OPTIONS, *_OWN_OPTIONS}:
            raise InvalidRequest(f"There is no option {min(unknown)} for a pooling model.", min(unknown))
        own = {name: read_field(name, given.pop(name, None), kind) for name, kind in _OWN_OPTIONS.items()}
        shared = read_options({"truncation_side": "right"} | given)
        self._check_dimensions(own["dimensions"])
        use_activation = pooling.use_activation if own["use_activation"] is None else own["use_activation"]
        prompt = self._prompt(own["instruction"], own["prompt_name"])
        return PoolingOptions(shared, own["dimensions"] or pooling.dimensions, use_activation, prompt)

    def read(self, piece: Piece, options: PoolingOptions) -> list[Input]:
        inputs: list[Input] = []
        try:
            for one in (self._pairs if piece.queries else self._singles)(piece, options):
                inputs.append(one)
        except TooLarge as error:  # the tokenizer's, which cannot name the text
            raise TooLarge(f"{piece.field}[{piece.first + len(inputs)}]: {error}", piece.field) from None
        for index, (tokens, _) in enumerate(inputs, piece.first):
            if not tokens:
                raise InvalidRequest(f"{piece.field}[{index}] has no tokens.", piece.field)
            if len(tokens) > self._max_length:
                raise TooLarge(
                    f"This model's maximum context length is {self._max_length} tokens, and "
                    f"{piece.field}[{index}] makes {len(tokens)}. Shorten it, or set "
                    "truncate_prompt_tokens to -1.",
                    piece.field,
                )
            if max(tokens) >= self._vocab_size:
                raise InvalidRequest(
                    f"{piece.field}[{index}] spells a token that the model lacks.", piece.field
                )
        return inputs

    def _check_dimensions(self, dimensions: int | None) -> None:
        listed = self.pooling.matryoshka_dimensions
        if dimensions and self.pooling.task != "embed":
            raise InvalidRequest("dimensions is for embeddings, and this model gives scores.", "dimensions")
        if dimensions and (dimensions > self.width or (listed and dimensions not in listed)):
            allowed = " or ".join(map(str, listed)) or f"1 to {self.width}"
            raise InvalidRequest(f"dimensions is {dimensions}; this model takes {allowed}.", "dimensions")

    def _prompt(self, instruction: str | None, name: str | None) -> str:
        prompts = dict(self.pooling.prompts)
        if instruction is not None and name is not None:
            raise InvalidRequest("Give instruction or prompt_name, and not both.", "prompt_name")
        if name is not None and name not in prompts:
            known = ", ".join(prompts) or "none"
            raise InvalidRequest(
                f"There is no prompt_name {name!r:.40}; this model has {known}.", "prompt_name"
            )
        if instruction and not self.pooling.includes_prompt:
            raise InvalidRequest(
                "This model leaves a prompt out of its pooling (include_prompt), which is not supported; "
                "leave out instruction.",
                "instruction",
            )
        check_text([instruction or ""], "instruction")
        return prompts.get(name or "", self.pooling.default_prompt) if instruction is None else instruction

    def _singles(self, piece: Piece, options: PoolingOptions) -> Iterator[Input]:
        tokenizer, side = self._tokenizer, options.shared.truncation_side
        for index, one in enumerate(piece.inputs, piece.first):
            self._check(one, piece.field, index, may_be_ids=True)
        texts = [one for one in piece.inputs if isinstance(one, str)]
        if tokenizer.frames:
            encoded = self._framed([{"user": text} for text in texts], options)
        else:
            adds = options.shared.add_special_tokens is not False
            before, after = (tokenizer.before, tokenizer.after) if adds else ([], [])
            room = self._room(options, len(before) + len(after))
            bare = tokenizer.encode_all([options.prompt + one for one in texts], _enough(room, side))
            encoded = ([*before, *cut(ids, room, side), *after] for ids in bare)
        for one in piece.inputs:
            yield Input(
                cut(list(one), self._room(options, 0), side)
                if isinstance(one, list | tuple)
                else next(encoded)
            )

    def _pairs(self, piece: Piece, options: PoolingOptions) -> Iterator[Input]:
        tokenizer, side = self._tokenizer, options.shared.truncation_side
        for index, one in enumerate(piece.inputs, piece.first):
            self._check(one, piece.field, index, may_be_ids=False)
        documents, queries = list(map(str, piece.inputs)), list(dict.fromkeys(piece.queries))
        for query in queries:
            self._check(query, "query", None, may_be_ids=False)
        pairs = zip(piece.queries, documents, strict=True)
        if tokenizer.frames:
            yield from map(
                Input, self._framed([{"query": one, "document": other} for one, other in pairs], options)
            )
        elif self.pooling.label_tokens:  # a language model knows no pairs
            yield from self._singles(piece._replace(inputs=[one + other for one, other in pairs]), options)
        else:
            room = self._room(options, tokenizer.pair_tokens)
            firsts = self._encode_queries(queries, options.prompt)
            longest = max(room, *map(len, firsts.values()))  # the cut depends on which text is the longer
            seconds = tokenizer.encode_all(documents, _enough(longest, side))
            for query, second in zip(piece.queries, seconds, strict=True):
                yield Input(*tokenizer.pair(*cut_pair(firsts[query], second, room, side)))

    def _encode_queries(self, queries: list[str], prompt: str) -> dict[str, Ids]:
        try:
            encoded = self._tokenizer.encode_all([prompt + one for one in queries])
            return dict(zip(queries, encoded, strict=True))
        except TooLarge as error:
            raise InvalidRequest(f"query: {error}", "queries") from None

    def _framed(self, texts: list[dict[str, str]], options: PoolingOptions) -> Iterator[Ids]:
        """A cut keeps what the template writes after the texts, or on the left what it writes before them."""
        tokenizer, side = self._tokenizer, options.shared.truncation_side
        frame: Frame | None = tokenizer.frames.get(bool(options.prompt))
        if frame is None:
            raise InvalidRequest("This model's template has no place for an instruction.", "instruction")
        kept = tokenizer.encode(frame.pieces[0 if side == "left" else -1], add_special_tokens=False)
        room = self._room(options, len(kept))
        prompted = [one | {PROMPT_ROLE: options.prompt} for one in texts]
        for ids in tokenizer.encode_framed(frame, prompted, _enough(room + len(kept), side)):
            if len(ids) <= room + len(kept):
                yield ids
            else:
                yield kept + cut(ids, room, side) if side == "left" else cut(ids, room, side) + kept

    def _room(self, options: PoolingOptions, special_tokens: int) -> int:
        """For the tokens of an input's texts. Without truncation, it cuts nothing that may be tokenized."""
        if (count := options.shared.truncate_prompt_tokens) is None:
            return ALL_TOKENS
        count = self._max_length if count == -1 else min(count, self._max_length)
        if count <= special_tokens:
            raise InvalidRequest(
                f"truncate_prompt_tokens leaves {count} tokens, and the model adds {special_tokens} of its "
                "own; raise it.",
                "truncate_prompt_tokens",
            )
        return count - special_tokens

    def _check(self, one: object, field: str, index: int | None, *, may_be_ids: bool) -> None:
        name = field if index is None else f"{field}[{index}]"
        try:
            if isinstance(one, str):
                check_text([one], name)
                if self._tokenizer.surely_exceeds(one, MAX_TOKENIZED):
                    raise InvalidRequest(f"{name} has more than {MAX_TOKENIZED} tokens, which is the limit.")
            elif may_be_ids and isinstance(one, list | tuple):
                check_token_ids(one, self._vocab_size, name)
            else:
                forms = "a text or a list of token ids" if may_be_ids else "a text"
                raise InvalidRequest(f"{name} must be {forms}, not {type(one).__name__}.")
        except InvalidRequest as error:
            raise InvalidRequest(str(error), field) from None


def _enough(room: int, side: Side) -> int:
    """The tokens from a text's start that a cut needs, with one to show that there are more."""
    return room + 1 if side == "right" else ALL_TOKENS
