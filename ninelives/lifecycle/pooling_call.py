"""A call that embeds or scores. It runs its inputs a piece at a time, and puts the result together."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ninelives.actors.memory import Account, Charge
from ninelives.config.fields import Natural, read_field
from ninelives.errors import InvalidRequest, WeightsChanged
from ninelives.lifecycle.options import MAX_BATCH_SIZE
from ninelives.lifecycle.pooling import Piece, PoolingInputs
from ninelives.lifecycle.prompts import is_list_of
from ninelives.lifecycle.results import Usage
from ninelives.lifecycle.stream import Stream
from ninelives.lifecycle.waiting import WaitingLine

MAX_PIECE_INPUTS = 2048
_LEAST_NORM = 1e-12
_ONLY_FOR_QUERIES = ("instruction", "prompt_name")

Floats = NDArray[np.float32]


class Embeddings(msgspec.Struct, frozen=True, eq=False):
    embeddings: Floats  # a row for each input
    usage: Usage
    weight_version: str


class Scores(msgspec.Struct, frozen=True):
    scores: list[float]  # one for each pair
    usage: Usage
    weight_version: str


class Ranked(msgspec.Struct, frozen=True):
    index: int  # among the documents
    score: float


class Ranking(msgspec.Struct, frozen=True):
    results: list[Ranked]  # the best first
    usage: Usage
    weight_version: str


class PoolingCall:
    def __init__(
        self,
        inputs: PoolingInputs,
        values: Mapping[str, Any],
        open_stream: Callable[[Piece, dict[str, Any]], Stream],
        account: Account,
        places: int,  # the most requests that the engine holds
        line: WaitingLine | None = None,  # for a server's call, whose account may not wait
    ) -> None:
        self._pooling, self._width = inputs.pooling, inputs.width
        self._values, self._options = dict(values), inputs.options(values)
        self._open_stream = open_stream
        self._account = account
        self._line = line
        self._most_inputs = min(MAX_PIECE_INPUTS, places)
        self._prompt_tokens = self._cached_tokens = 0
        self._version = self._fingerprint = ""  # of the weights of its first piece

    async def embed(self, given: object) -> Embeddings:
        if self._pooling.task != "embed":
            raise InvalidRequest(
                "This model is a reranker and gives no embeddings; score or rerank with it.", "model"
            )
        inputs = _listed([given] if is_list_of(given, (int,)) else given, "input")
        rows = await self._on_one_version(partial(self._run, inputs, [], "input", self._values))
        rows = np.ascontiguousarray(rows[:, : self._options.dimensions])
        return Embeddings(
            _normalised(rows) if self._options.use_activation else rows, self._usage, self._version
        )

    async def score(self, queries: object, documents: object) -> Scores:
        """One query goes with every document, and several each with their own."""
        firsts, seconds = _listed(queries, "queries"), _listed(documents, "documents")
        if len(firsts) not in (1, len(seconds)):
            raise InvalidRequest(
                f"queries has {len(firsts)} texts for {len(seconds)} documents; give one, or one for each.",
                "queries",
            )
        if strays := [index for index, one in enumerate(firsts) if not isinstance(one, str)]:
            raise InvalidRequest(f"queries[{strays[0]}] must be a text.", "queries")
        if self._pooling.task == "embed":
            cosines = await self._on_one_version(partial(self._cosines, firsts, seconds))
            return Scores(cosines.tolist(), self._usage, self._version)
        paired = [*firsts] * (len(seconds) // len(firsts))
        rows = await self._on_one_version(partial(self._run, seconds, paired, "documents", self._values))
        logits = rows[:, 0].astype(np.float64)
        has_sigmoid = self._options.use_activation and self._pooling.has_sigmoid
        return Scores(
            (np.exp(-np.logaddexp(0, -logits)) if has_sigmoid else logits).tolist(),
            self._usage,
            self._version,
        )

    async def rerank(self, query: object, documents: object, top_n: object) -> Ranking:
        count = read_field("top_n", top_n, Natural | None)
        scored = await self.score(read_field("query", query, str), documents)
        results = sorted(map(Ranked, range(len(scored.scores)), scored.scores), key=lambda one: -one.score)
        return Ranking(results[: count or None], scored.usage, scored.weight_version)

    @property
    def _usage(self) -> Usage:
        return Usage(self._prompt_tokens, 0, self._cached_tokens)

    async def _on_one_version(self, work: Callable[[], Awaitable[Floats]]) -> Floats:
        """An update waits only for the piece that runs. Nothing has been shown, so all begins again, once."""
        try:
            return await work()
        except WeightsChanged:
            self._prompt_tokens = self._cached_tokens = 0
            self._version = self._fingerprint = ""
        return await work()

    async def _cosines(self, queries: Sequence[object], documents: Sequence[object]) -> Floats:
        plain = {name: value for name, value in self._values.items() if name not in _ONLY_FOR_QUERIES}
        firsts = (await self._run(queries, [], "queries", self._values))[:, : self._options.dimensions]
        with self._charge_rows(len(queries)):
            seconds = (await self._run(documents, [], "documents", plain))[:, : self._options.dimensions]
        return np.einsum("ij,ij->i", _normalised(firsts), _normalised(seconds))  # type: ignore[no-any-return]

    async def _run(
        self, inputs: Sequence[object], queries: Sequence[Any], field: str, values: dict[str, Any]
    ) -> Floats:
        """Return what the model gives for each. The charges are for that, and for the requests' copy."""
        with self._charge_rows(len(inputs)), self._charge_rows(min(len(inputs), self._most_inputs)):
            rows = np.empty((len(inputs), self._width), np.float32)
            for some in self._pieces(inputs, queries):
                piece = Piece(inputs[some], queries[some], field, some.start)
                run = partial(self._run_piece, piece, values)
                count = some.stop - some.start
                rows[some] = await (self._line.run_piece(self._account, count, run) if self._line else run())
        return rows

    async def _run_piece(self, piece: Piece, values: dict[str, Any]) -> Floats:
        async with self._open_stream(piece, dict(values)) as stream:
            async for _ in stream:
                pass
            self._check_weights(stream)
            self._prompt_tokens += stream.usage.prompt_tokens
            self._cached_tokens += stream.usage.cached_tokens
            return np.frombuffer(b"".join(stream.pooled), np.float32).reshape(-1, self._width)

    def _charge_rows(self, count: int) -> Charge:
        """Only the library takes more than a piece, and its results are the program's own memory."""
        return self._account.charge(4 * min(count, MAX_PIECE_INPUTS) * self._width)

    def _check_weights(self, stream: Stream) -> None:
        """Vectors of two versions cannot be compared, so no result holds both. A name may be used twice."""
        fingerprint = stream.record.fingerprint
        if self._version and (stream.weight_version, fingerprint) != (self._version, self._fingerprint):
            raise WeightsChanged("The weights were replaced before this call had finished; send it again.")
        self._version, self._fingerprint = stream.weight_version, fingerprint

    def _pieces(self, inputs: Sequence[object], queries: Sequence[str]) -> Iterator[slice]:
        """Only one piece's tokens and requests are held at a time, so a list may be of any length."""
        first = size = 0
        for index, one in enumerate(inputs):
            own = len(one) if isinstance(one, str | list | tuple) else 0
            own += len(self._options.prompt) + (len(queries[index]) if queries else 0)
            if index > first and (index - first == self._most_inputs or size + own > MAX_BATCH_SIZE):
                yield slice(first, index)
                first, size = index, 0
            size += own
        yield slice(first, len(inputs))


def _listed(given: object, field: str) -> Sequence[object]:
    if isinstance(given, str):
        return [given]
    if not isinstance(given, list | tuple):
        raise InvalidRequest(f"{field} must be a text or a list, not {type(given).__name__}.", field)
    if not given:
        raise InvalidRequest(f"{field} is empty.", field)
    return given


def _normalised(rows: Floats) -> Floats:
    """In place."""
    rows /= np.sqrt(np.einsum("ij,ij->i", rows, rows)).clip(_LEAST_NORM)[:, None]
    return rows
