"""How a checkpoint's projections are quantised, in terms that all formats share."""

import math
import re
from collections.abc import Sequence
from typing import Literal, TypeVar

import msgspec

CodeType = Literal["fp8", "int8", "int4", "nvfp4", "mxfp4"]
"""What the kernels can read: e4m3, signed bytes, unsigned 4-bit integers with a zero point, and e2m1 twice.

NVFP4 has an e4m3 scale for each 16 inputs and one more for the matrix. MXFP4 has a power of two for each 32.
"""
CODE_BITS: dict[CodeType, int] = {"fp8": 8, "int8": 8, "int4": 4, "nvfp4": 4, "mxfp4": 4}
# So many inputs of an output lie together in the kernels' words, and no rank's edge may part them.
PACK_FACTORS: dict[CodeType, int] = {"fp8": 2, "int8": 4, "int4": 8, "nvfp4": 16, "mxfp4": 32}
# What a worker holds for each output and group. Four bytes are a scale, and a zero point if there is one.
SCALE_BYTES: dict[CodeType, int] = {"fp8": 4, "int8": 4, "int4": 4, "nvfp4": 1, "mxfp4": 1}
_Extras = TypeVar("_Extras")


class QuantSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The loader trusts only the format. It goes by a module's tensors to tell whether that is quantised."""

    method: str  # its module in `weights/formats`
    pack_factor: int  # ranks cut a projection's inputs at multiples of this
    group_size: int  # inputs that share a scale; -1 for all of them
    block_rows: int = 1  # outputs that share a scale
    act_order: bool = False  # a group's inputs are not neighbours, so every rank holds all the scales
    has_fp8_inputs: bool = False  # config.json asks for dynamic FP8 activations beside block FP8 weights
    ignored: tuple[str, ...] = ()  # patterns of the modules that are declared unquantised
    targets: tuple[str, ...] = ("",)  # patterns of the others that it is declared for
    schemes: tuple["QuantSpec", ...] = ()  # where a format can mix several; the first that fits counts
    extras: str = "{}"  # what only its format knows of, as JSON

    @classmethod
    def of_schemes(cls, schemes: Sequence["QuantSpec"], ignored: tuple[str, ...]) -> "QuantSpec":
        """Ranks cut the inputs where it suits every scheme."""
        pack_factor = math.lcm(*(one.pack_factor for one in schemes))
        groups = [one.group_size for one in schemes if one.group_size > 0]
        return cls(
            method=schemes[0].method,
            pack_factor=pack_factor,
            group_size=math.lcm(pack_factor, *groups) if groups else -1,
            act_order=any(one.act_order for one in schemes),
            has_fp8_inputs=any(one.has_fp8_inputs for one in schemes),
            ignored=ignored,
            schemes=tuple(schemes),
        )

    @property
    def name(self) -> str:
        """The format's name, as `quant_method` spells it."""
        return self.method.replace("_", "-")

    def declared_for(self, module: str, *aliases: str) -> "QuantSpec | None":
        """Return the scheme that config.json gives a module under any of its names, or None for plain."""
        names = (module, *aliases)

        def is_among(patterns: tuple[str, ...]) -> bool:
            return any(re.match(pattern, name) for pattern in patterns for name in names)

        declared = (one for one in self.schemes or (self,) if is_among(one.targets))
        return None if is_among(self.ignored) else next(declared, None)

    def read_extras(self, kind: type[_Extras]) -> _Extras:
        return msgspec.json.decode(self.extras, type=kind)

    def group_for(self, in_features: int) -> int:
        return in_features if self.group_size < 0 else min(self.group_size, in_features)
