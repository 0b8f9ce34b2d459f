"""`--quantization int8`: plain weights are rounded as they load, with one scale for each output."""

from ninelives.specs.model import ModelSpec
from ninelives.specs.sharding import Cut
from ninelives.weights.format import LoadTimeFormat
from ninelives.weights.quantised import RoundedOnLoad, Weight
from ninelives.weights.slices import slice_of_plain
from ninelives.weights.stored import Stored

_SCALE_BYTES = 4


class Int8(LoadTimeFormat):
    flags = ("int8",)
    bits = 8

    def is_chosen(self, spec: ModelSpec) -> bool:
        return spec.load_as == "int8"

    def held_bytes(self, out_features: int, in_features: int) -> int:
        return out_features * (in_features + _SCALE_BYTES)

    def quantise(self, module: str, whole: Stored, outputs: Cut, inputs: Cut) -> Weight:
        return RoundedOnLoad.of(slice_of_plain(whole, outputs, inputs))


FORMAT = Int8()
