"""`--quantization fp8`: plain weights are rounded to e4m3 as they load, with one scale for each output."""

import functools

import numpy as np
from numpy.typing import NDArray

from ninelives.errors import StartupError
from ninelives.specs.model import ModelSpec
from ninelives.specs.quantisation import PACK_FACTORS, SCALE_BYTES
from ninelives.specs.sharding import Cut
from ninelives.weights.format import TABLES_AND_HEADS, LoadTimeFormat
from ninelives.weights.quantised import E4M3, FP8_MAX, Quantised, Weight
from ninelives.weights.slices import by_slabs, slice_of_plain
from ninelives.weights.stored import Stored

_MIN_ROW_MAX = 1e-30  # a row of zeros needs a scale too


class Fp8AtLoad(LoadTimeFormat):
    flag = "fp8"
    bits = 8
    code_type = "fp8"

    def for_module(
        self, spec: ModelSpec, module: str, in_features: int, *, is_table: bool = False
    ) -> LoadTimeFormat | None:
        """Only a plain table can be looked up, and the kernels take FP8 codes in pairs."""
        is_spared = is_table or TABLES_AND_HEADS.search(module) or in_features % PACK_FACTORS["fp8"]
        return None if is_spared else super().for_module(spec, module, in_features)

    def held_bytes(self, out_features: int, in_features: int) -> int:
        return out_features * (in_features + SCALE_BYTES["fp8"])

    def quantise(self, module: str, whole: Stored, outputs: Cut, inputs: Cut) -> Weight:
        """An output's scale comes from all its inputs, so no value depends on the number of ranks."""
        rows = slice_of_plain(whole, outputs, Cut.all(inputs.whole))
        own = slice_of_plain(whole, outputs, inputs)
        scales = functools.cache(functools.partial(_scales, module, rows))

        def read_codes(down: range, across: range) -> NDArray[np.uint8]:
            values, divisors = own.part(down, across), scales()[down.start : down.stop, None]
            return by_slabs(values, lambda slab, places: _to_e4m3(slab / divisors[places]))

        def read_scales(_: range, across: range) -> NDArray[np.float32]:
            return scales()[None, across.start : across.stop]

        return Quantised(
            name=module,
            code_type="fp8",
            codes=rows.derived(own.shape, "float8_e4m3fn", read_codes),
            scales=rows.derived((1, outputs.size), "float32", read_scales),
            group_size=inputs.size,
        )


def _scales(module: str, rows: Stored) -> NDArray[np.float32]:
    row_max = by_slabs(rows, lambda slab, _: np.abs(slab).max(1))
    if not np.isfinite(row_max).all():
        raise StartupError(f"{module} holds a weight that is not finite; download it again.")
    return np.asarray(np.maximum(row_max, _MIN_ROW_MAX) / FP8_MAX, np.float32)


def _to_e4m3(values: NDArray[np.float32]) -> NDArray[np.uint8]:
    """The low half of a float only breaks ties, so one bit stands for it."""
    bits = values.view(np.uint32)
    return _nearest_codes().take((bits | (bits & 0xFFFF) + 0xFFFF) >> 16)


@functools.cache
def _nearest_codes() -> NDArray[np.uint8]:
    """Return the code for the high half of each float. A tie goes to the even code."""
    sizes = (np.arange(1 << 15, dtype=np.uint32) << 16).view(np.float32)
    middles = (E4M3[:126] + E4M3[1:127]) / 2
    below, above = (np.searchsorted(middles, sizes, side) for side in ("left", "right"))
    codes = np.where(below % 2, above, below).astype(np.uint8)
    return np.concatenate([codes, codes | 0x80])


FORMAT = Fp8AtLoad()
