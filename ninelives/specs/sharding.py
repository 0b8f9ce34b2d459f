"""Which heads, channels, experts and tokens each rank of a replica holds.

Shares may be uneven, so nothing is padded. Rank 0 has the largest of each. Whatever is not cut here, such as
norms and routers, every rank holds whole.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace

from ninelives.specs.model import AttentionSpec, ModelSpec
from ninelives.specs.quantisation import QuantSpec
from ninelives.specs.rounding import cdiv
from ninelives.specs.vision import VisionSpec

PLAIN_BLOCK = 128  # kernels like unquantised widths in multiples of this
PLAIN_MULTIPLE = 16  # and need only multiples of this
MAX_IMBALANCE = 1 / 16  # by which the widest share may exceed the mean, to keep larger blocks whole


class Cut(NamedTuple):
    """One rank's shard of an axis: `start` to `stop`, out of `whole`."""

    start: int
    stop: int
    whole: int
    unit: int = 0  # every rank's start is a multiple of it; 0 if all start at 0

    @classmethod
    def all(cls, whole: int) -> "Cut":
        return cls(0, whole, whole)

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def is_whole(self) -> bool:
        return self.size == self.whole

    def times(self, factor: int) -> "Cut":
        return Cut(*(factor * value for value in self))

    def block(self, size: int) -> int:
        """The largest part of a block of scales that no rank's edge cuts through."""
        return size if size >= self.whole else math.gcd(size, self.unit)


class TowerShare(NamedTuple):
    """A rank's part of each block of a vision tower. Every rank holds the rest of the tower whole."""

    heads: Cut
    kv_heads: Cut
    mlp: Cut


class Share(NamedTuple):
    """One rank's shard of every axis that tensor parallelism splits."""

    heads: Cut
    kv_heads: Cut
    value_heads: Cut  # of the Gated DeltaNet
    key_heads: Cut
    mlp: Cut
    experts: Cut  # by their numbers
    expert: Cut  # the width of each
    shared: Cut  # the width of the shared expert
    vocab: Cut
    rank: int
    ranks: int

    def heads_of(self, attention: ModelSpec | AttentionSpec) -> tuple[Cut, Cut]:
        """The rank's heads and KV heads, of layers that may have other numbers of them than the model."""
        heads, kv_heads = _split_attention(attention, self.ranks)
        return heads[self.rank], kv_heads[self.rank]

    def rows_of(self, table_rows: int) -> Cut:
        """The rank's rows of an embedding, which may have another length than the vocabulary."""
        return _split_features(table_rows, self.ranks, None, "an embedding")[self.rank]

    def tower_of(self, vision: VisionSpec, quant: QuantSpec | None) -> TowerShare:
        """Unless the ranks divide the tower's heads, each of them runs all of it."""
        ranks, counts = self.ranks, (vision.num_heads, vision.num_kv_heads)
        cuts_words = quant and (vision.num_heads // ranks * vision.head_dim) % quant.pack_factor
        if not (vision.num_kv_heads % ranks or cuts_words):
            with suppress(Indivisible):
                mlp = _split_features(vision.mlp_width, ranks, quant, "a tower's MLP")
                heads, kv_heads = (_split_evenly(count, ranks, 1)[self.rank] for count in counts)
                return TowerShare(heads, kv_heads, mlp[self.rank])
        return TowerShare(*map(Cut.all, (*counts, vision.mlp_width)))

    def narrow(self, spec: ModelSpec) -> ModelSpec:
        """The rank's heads and widths. It still routes among all experts, and samples among all tokens."""
        return replace(
            spec,
            num_heads=self.heads.size,
            num_kv_heads=self.kv_heads.size,
            other_attention=tuple(map(self._narrow_attention, spec.other_attention)),
            mlp_width=self.mlp.size,
            recurrent=replace(
                spec.recurrent, key_heads=self.key_heads.size, value_heads=self.value_heads.size
            ),
            experts=replace(spec.experts, width=self.expert.size, shared_width=self.shared.size),
            vision=spec.vision and self._narrow_tower(spec.vision, spec.quant),
        )

    def _narrow_tower(self, vision: VisionSpec, quant: QuantSpec | None) -> VisionSpec:
        heads, kv_heads, mlp = self.tower_of(vision, quant)
        return replace(vision, num_heads=heads.size, num_kv_heads=kv_heads.size, mlp_width=mlp.size)

    def _narrow_attention(self, group: AttentionSpec) -> AttentionSpec:
        heads, kv_heads = self.heads_of(group)
        return replace(group, num_heads=heads.size, num_kv_heads=kv_heads.size)


class Indivisible(ValueError):
    """The ranks cannot share something. The message names it."""


def share_out(spec: ModelSpec, ranks: int, by_expert: bool = False) -> list[Share]:
    """Return each rank's share, or raise Indivisible."""
    recurrent, experts, quant = spec.recurrent, spec.experts, spec.quant
    heads = _split_attention(spec, ranks)
    for group in spec.other_attention:
        _split_attention(group, ranks)

    def uncut(whole: int) -> list[Cut]:
        return [Cut.all(whole)] * ranks

    linear_heads = uncut(recurrent.value_heads), uncut(recurrent.key_heads)
    if recurrent.layers:
        linear_heads = _split_heads(
            recurrent.value_heads, recurrent.key_heads, ranks, "linear heads", "key heads"
        )
    mlp = uncut(spec.mlp_width)
    numbers = uncut(experts.count)
    expert = uncut(experts.width)
    if len(experts.layers) < spec.num_layers:
        mlp = _split_features(spec.mlp_width, ranks, quant, "an MLP")
    if experts.layers and by_expert:
        if experts.count < ranks:
            raise Indivisible(f"{experts.count} experts")
        numbers = _split_evenly(experts.count, ranks, 1)
    elif experts.layers:
        expert = _split_features(experts.width, ranks, quant, "an expert")
    shared = (
        _split_features(experts.shared_width, ranks, quant, "a shared expert")
        if experts.shared_width
        else uncut(0)
    )
    vocab = _split_features(spec.vocab_size, ranks, None, "a vocabulary")
    axes = (*heads, *linear_heads, mlp, numbers, expert, shared, vocab)
    return [Share._make((*cuts, rank, ranks)) for rank, cuts in enumerate(zip(*axes, strict=True))]


def _split_attention(attention: ModelSpec | AttentionSpec, ranks: int) -> tuple[list[Cut], list[Cut]]:
    return _split_heads(attention.num_heads, attention.num_kv_heads, ranks, "attention heads", "KV heads")


def _split_heads(
    count: int, kv_count: int, ranks: int, name: str, kv_name: str
) -> tuple[list[Cut], list[Cut]]:
    """A rank has whole groups of heads, or else an equal part of one group and a copy of its KV head."""
    if ranks <= kv_count:
        groups = _split_evenly(kv_count, ranks, 1)
        return [cut.times(count // kv_count) for cut in groups], groups
    if ranks % kv_count or count % ranks:
        raise Indivisible(f"{count} {name} with {kv_count} {kv_name}")
    return _split_evenly(count, ranks, 1), [
        cut for cut in _split_evenly(kv_count, kv_count, 1) for _ in range(ranks // kv_count)
    ]


def _split_features(whole: int, ranks: int, quant: QuantSpec | None, name: str) -> list[Cut]:
    """Cut at the edges of the largest blocks that leave the ranks about even."""
    if ranks == 1 or (quant is None and whole % (ranks * PLAIN_MULTIPLE) == 0):
        return _split_evenly(whole, ranks, 1)
    block = quant.group_size if quant and 0 < quant.group_size < whole else PLAIN_BLOCK
    units = [unit for unit in range(block, 0, -quant.pack_factor if quant else -1) if block % unit == 0]
    ways = [_split_evenly(whole, ranks, unit) for unit in units if cdiv(whole, unit) >= ranks]
    if not ways:
        raise Indivisible(f"{name} that is {whole} wide")
    most = max((1 + MAX_IMBALANCE) * whole / ranks, ways[-1][0].size)
    return next(cuts for cuts in ways if cuts[0].size <= most)


def _split_evenly(whole: int, ranks: int, unit: int) -> list[Cut]:
    each, spare = divmod(cdiv(whole, unit), ranks)
    starts: Sequence[int] = [0, *accumulate(unit * (each + (rank < spare)) for rank in range(ranks - 1))]
    common = math.gcd(*starts)
    return [Cut(start, stop, whole, common) for start, stop in zip(starts, [*starts[1:], whole], strict=True)]
