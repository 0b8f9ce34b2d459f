"""A pooling model, an encoder or a decoder, and clients that check what it gives against the oracle."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from random import Random
from typing import Any

import tokenizers
from msgspec.structs import replace

from ninelives import Engine, EngineBusy, NinelivesError, RequestFailed, RequestQuarantined
from ninelives.chaos.sim import model
from ninelives.chaos.sim.ledger import Ledger
from ninelives.chaos.sim.model import Mark
from ninelives.chaos.sim.scenario import SPEC, STEP_TIMEOUT_S, deploy, draw_model
from ninelives.config.resolve import Deployment
from ninelives.config.settings import EngineSettings
from ninelives.specs.pooling import PoolingSpec
from ninelives.text.pooling import PoolingTokenizer

_FIRST, _SEPARATOR = 2, 3  # the special tokens
_MARKS = (Mark.CRASH, Mark.HANG, Mark.OUT_OF_MEMORY, Mark.NON_FINITE)
_POISON_SHARE = 0.06  # of the calls that embed


def has_pooling(seed: int) -> bool:
    return seed % 6 == 4


@cache
def pair_tokenizer() -> PoolingTokenizer:
    """Each character is the token of its code. The second text of a pair has a token type of its own."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({chr(one): one for one in range(model.BYTES)}, []))
    backend.post_processor = tokenizers.processors.BertProcessing(("", _SEPARATOR), ("", _FIRST))
    return PoolingTokenizer(backend, {}, has_types=True)


def draw_pooling(random: Random) -> Deployment:
    is_encoder, page_size = random.random() < 0.6, random.choice([2, 8])
    pooling = PoolingSpec(task=random.choice(["embed", "score"]), method="last", use_activation=False)
    settings = EngineSettings(
        block_size=page_size,
        num_gpu_blocks_override=random.choice([80, 160]) // page_size,
        max_num_seqs=random.choice([1, 3, 32]),
        max_num_batched_tokens=random.choice([7, 30, 256]),
        async_scheduling=random.random() < 0.8,
        warm_spare=random.random() < 0.7,
        step_timeout=STEP_TIMEOUT_S,
        tensor_parallel_size=1 if is_encoder else random.choice([1, 2]),
        data_parallel_size=random.choice([1, 1, 2]),
    )
    return deploy(
        settings, replace(SPEC if is_encoder else draw_model(random), is_encoder=is_encoder, pooling=pooling)
    )


@dataclass
class PoolingClients:
    engine: Engine
    ledger: Ledger
    random: Random
    glitched_seeds: set[int]  # once a passing fault has hit any row, a request may have failed for it

    async def run_call(self, number: int, within_s: float) -> None:
        """Its texts begin alike, and some calls are repeats, so that a prefix cache would have hits."""
        random = self.random
        query, *documents = (
            "abcdefgh"[: random.choice([1, 8])] + "xy" * random.randrange(12) for _ in range(7)
        )
        del documents[random.randint(1, len(documents)) :]
        is_pair = self.engine.task == "score"
        before = [_FIRST, *query.encode(), _SEPARATOR] if is_pair else [_FIRST]
        inputs = [[*before, *document.encode(), _SEPARATOR] for document in documents]
        mark = random.choice(_MARKS) if not is_pair and random.random() < _POISON_SHARE else None
        if mark:
            random.choice(inputs).insert(1, int(mark))
        options = {"tenant": f"poison {number}" if mark else random.choice("aab")}
        leaves_after_s = random.random() if random.random() < 0.1 else None
        await asyncio.sleep(random.uniform(0, within_s))
        self.ledger.requests += len(inputs)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(leaves_after_s):
                    values = await self._ask(query, documents, inputs, options)
                expected = [model.pooled(model.cells_of(one), len(before) * is_pair) for one in inputs]
                self.ledger.require(
                    values == expected and not mark, f"pooling call {number} got wrong values"
                )
        except NinelivesError as error:
            self.ledger.require(self._is_expected(error, mark), f"pooling call {number} failed: {error!r}")

    async def _ask(
        self, query: str, documents: list[str], inputs: list[list[int]], options: dict[str, Any]
    ) -> Any:
        if self.engine.task == "score":
            scored = await self.engine.score(query, documents, **options)
            values, usage = scored.scores, scored.usage
        else:
            embedded = await self.engine.embed(inputs, **options)
            values, usage = embedded.embeddings[:, 0].tolist(), embedded.usage
        self.ledger.branches["inputs pooled"] += len(values)
        self.ledger.branches["pooled from the cache"] += usage.cached_tokens > 0
        return values

    def _is_expected(self, error: NinelivesError, mark: Mark | None) -> bool:
        if mark:
            self.ledger.branches["pooling poison isolated"] += isinstance(error, RequestQuarantined)
            return isinstance(error, RequestFailed | EngineBusy)
        is_glitch = bool(self.glitched_seeds) and "non-finite" in str(error)
        return is_glitch or "revoked twice" in str(error)
