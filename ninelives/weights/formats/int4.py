"""`--quantization int4`: plain weights are rounded as they load, with a scale and a zero point a group."""

import functools
import math

import numpy as np
from numpy.typing import NDArray

from ninelives.errors import StartupError
from ninelives.specs.model import ModelSpec
from ninelives.specs.quantisation import SCALE_BYTES
from ninelives.specs.sharding import Cut
from ninelives.specs.tensors import StoredDtype
from ninelives.weights.format import TABLES_AND_HEADS, LoadTimeFormat
from ninelives.weights.formats import int8
from ninelives.weights.quantised import INT4_PER_WORD, Quantised, Weight, pack_int4
from ninelives.weights.slices import by_slabs, slice_of_plain
from ninelives.weights.stored import CARRIERS, Stored

GROUP_SIZE = 32  # or the largest part of it that divides a rank's inputs
_TOP_CODE = 15
_LEAST_SCALE = 1e-30  # a group of zeros needs one too


class Int4(LoadTimeFormat):
    flag = "int4"
    bits = 5  # with the scales
    code_type = "int4"

    def for_module(
        self, spec: ModelSpec, module: str, in_features: int, *, is_table: bool = False
    ) -> LoadTimeFormat | None:
        """Four bits in the head would cost much of the accuracy, and a table cannot be looked up in them."""
        if is_table or TABLES_AND_HEADS.search(module):
            return int8.FORMAT.for_module(spec, module, in_features) if spec.has_int8_tables else None
        return None if in_features % INT4_PER_WORD else super().for_module(spec, module, in_features)

    def held_bytes(self, out_features: int, in_features: int) -> int:
        groups = in_features // math.gcd(GROUP_SIZE, in_features)
        return out_features * (in_features // 2 + SCALE_BYTES["int4"] * groups)

    def quantise(self, module: str, whole: Stored, outputs: Cut, inputs: Cut) -> Weight:
        own, group_size = slice_of_plain(whole, outputs, inputs), math.gcd(GROUP_SIZE, inputs.size)
        words, groups = inputs.size // INT4_PER_WORD, inputs.size // group_size

        @functools.cache
        def rounded() -> NDArray[np.int32]:
            return by_slabs(own, lambda slab, _: _round(module, slab, group_size)).T

        def part(first: int, count: int, dtype: StoredDtype) -> Stored:
            def read(down: range, across: range) -> NDArray[np.generic]:
                values = rounded()[first + down.start : first + down.stop, across.start : across.stop]
                return (
                    values.view(np.float32)
                    if dtype == "float32"
                    else values.astype(CARRIERS[dtype], order="C")
                )

            return own.derived((count, outputs.size), dtype, read)

        return Quantised(
            name=module,
            code_type="int4",
            codes=part(0, words, "int32"),
            scales=part(words, groups, "float32"),
            zeros=part(words + groups, groups, "uint8"),
            group_size=group_size,
        )


def _round(module: str, rows: NDArray[np.float32], group_size: int) -> NDArray[np.int32]:
    """Return, for each row, its words of codes, the bits of its scales, and its zero points.

    The codes span a group's range, with 0 among their values. Least squares then fits the scale to them.
    """
    values = np.ascontiguousarray(rows.T).reshape(-1, group_size, len(rows))
    low, high = values.min(1, keepdims=True, initial=0), values.max(1, keepdims=True, initial=0)
    steps = np.maximum((high - low) / _TOP_CODE, _LEAST_SCALE)
    if not np.isfinite(steps).all():
        raise StartupError(f"{module} holds a weight that is not finite; download it again.")
    zeros = np.rint(-low / steps)
    levels = np.rint(values / steps)
    np.clip(levels, -zeros, _TOP_CODE - zeros, out=levels)
    scales = np.einsum("gio,gio->go", values, levels) / np.maximum(
        np.einsum("gio,gio->go", levels, levels), 1
    )
    words = pack_int4((levels + zeros).astype(np.uint8).reshape(-1, len(rows)))
    return np.concatenate([words, scales.view(np.int32), zeros[:, 0].astype(np.int32)]).T


FORMAT = Int4()
