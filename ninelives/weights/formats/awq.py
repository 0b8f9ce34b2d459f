"""AWQ in 4 bits: codes and zero points that are both packed along the outputs, in a shuffled order."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ninelives.errors import StartupError
from ninelives.specs.quantisation import QuantSpec
from ninelives.specs.rounding import cdiv
from ninelives.specs.tensors import Tensor
from ninelives.weights.checkpoint import Checkpoint
from ninelives.weights.format import CheckpointFormat, Projection, check_int4_group
from ninelives.weights.layouts import finite
from ninelives.weights.quantised import INT4_PER_WORD, Quantised, centred_zeros, unpack_int4
from ninelives.weights.stored import Stored

_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight outputs lies
_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


class _Config(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    version: str | None = None
    format: str | None = None
    modules_to_not_convert: list[str] | None = None


class Awq(CheckpointFormat):
    title = "AWQ"
    flags = ("awq", "awq_marlin", "moe_wna16")

    def read_config(self, config: Mapping[str, Any]) -> QuantSpec:
        declared = msgspec.convert({_OLD_KEYS.get(key, key): one for key, one in config.items()}, _Config)
        if declared.bits != 4:
            raise StartupError(f"AWQ weights of {declared.bits} bits are not supported; use 4 bits.")
        for layout in filter(None, (declared.version, declared.format)):
            if layout.lower() != "gemm":
                raise StartupError(f"The AWQ version {layout} is not supported; use gemm.")
        plain = ["lm_head", *(declared.modules_to_not_convert or ())]  # each is any part of a name
        return QuantSpec(
            method="awq",
            pack_factor=INT4_PER_WORD,
            group_size=check_int4_group(self.title, declared.group_size),
            ignored=(f".*({'|'.join(map(_as_pattern, plain))})",),
        )

    def forecast(self, projection: Projection) -> Iterator[Tensor]:
        shapes = _shapes(projection)
        yield projection.codes("qweight", shapes["qweight"], "int32", "int4")
        yield projection.scales("scales", shapes["scales"], "float16", "int4")
        yield projection.other("qzeros", shapes["qzeros"], "int32")

    def is_stored_in(self, checkpoint: Checkpoint, module: str) -> bool:
        return checkpoint.has(f"{module}.qweight")

    def take(self, checkpoint: Checkpoint, projection: Projection) -> Quantised:
        name, shapes = projection.name, _shapes(projection)
        qweight = checkpoint.take(f"{name}.qweight", *shapes["qweight"], dtypes=["int32"])
        qzeros = checkpoint.take(f"{name}.qzeros", *shapes["qzeros"], dtypes=["int32"])
        scales = checkpoint.take(f"{name}.scales", *shapes["scales"])
        words = (projection.in_features // INT4_PER_WORD, projection.out_features)
        return Quantised(
            name=name,
            code_type="int4",
            codes=qweight.computed(words, "int32", partial(_codes, qweight)),
            scales=finite(f"{name}.scales", scales),
            group_size=projection.group_size,
            zeros=qzeros.computed(scales.shape, "uint8", partial(_zero_points, qzeros)),
        )

    def dummy_values(
        self, quant: QuantSpec, tensor: Tensor, generator: np.random.Generator, count: int
    ) -> NDArray[Any]:
        return centred_zeros(count)


def _as_pattern(part: str) -> str:
    """A config that excludes a router, as `gate` or `mlp.gate`, does not mean `gate_proj`."""
    return re.escape(part) + ("(?!_proj)" if part.endswith("gate") else "")


def _shapes(projection: Projection) -> dict[str, tuple[int, ...]]:
    words, groups = cdiv(projection.out_features, INT4_PER_WORD), projection.num_groups
    return {
        "qweight": (projection.in_features, words),
        "scales": (groups, projection.out_features),
        "qzeros": (groups, words),
    }


def _words_of(outputs: range) -> tuple[range, slice]:
    """Return the words that hold these outputs, and where the outputs lie among theirs."""
    first, skipped = divmod(outputs.start, INT4_PER_WORD)
    return range(first, cdiv(outputs.stop, INT4_PER_WORD)), slice(skipped, skipped + len(outputs))


def _zero_points(qzeros: Stored, groups: range, outputs: range) -> NDArray[np.uint8]:
    words, wanted = _words_of(outputs)
    nibbles = unpack_int4(qzeros.part(groups, words).view()).reshape(len(groups), -1, INT4_PER_WORD)
    return nibbles[:, :, _NIBBLES].reshape(len(groups), -1)[:, wanted]


def _codes(qweight: Stored, rows: range, outputs: range) -> NDArray[np.int32]:
    """The words of eight neighbouring inputs are a square of nibbles. Swapping quarters transposes it."""
    words, wanted = _words_of(outputs)
    inputs = range(INT4_PER_WORD * rows.start, INT4_PER_WORD * rows.stop)
    squares = qweight.part(inputs, words).view().astype(np.uint32).reshape(len(rows), INT4_PER_WORD, -1)
    for half, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        upper, lower = np.moveaxis(squares.reshape(-1, 2, half, len(words)), 1, 0)
        changed = (upper >> 4 * half ^ lower) & mask
        lower ^= changed
        upper ^= changed << 4 * half
    in_order = np.stack([squares[:, nibble] for nibble in _NIBBLES], 2)
    return in_order.reshape(len(rows), -1)[:, wanted].view(np.int32)


FORMAT = Awq()
