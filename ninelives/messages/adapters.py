"""LoRA adapters. The host holds their weights, and a worker's slots are a cache of those."""

from ninelives.messages.base import Record


class Factors(Record, frozen=True):
    """What an adapter adds to one module: scale · B A x. The values have the worker's `LoraSpec.dtype`."""

    module: str  # within the decoder
    rank: int
    scale: float
    a: bytes  # [rank, in_features]
    b: bytes  # [out_features, rank]


class Adapter(Record, frozen=True):
    digest: str  # of the factors, so that it does not depend on a name or a folder
    factors: tuple[Factors, ...]


class AdapterPiece(Record, frozen=True):
    """Some of an adapter's factors, to be written to a slot before the plan's rows run."""

    slot: int
    digest: str
    factors: tuple[Factors, ...]
    is_first: bool  # it empties the slot
    is_last: bool  # rows may use the adapter from now on
