"""`--quantization int8`: plain weights are rounded as they load, with one scale for each output."""

from ninelives.specs.quantisation import SCALE_BYTES
from ninelives.specs.sharding import Cut
from ninelives.weights.format import LoadTimeFormat
from ninelives.weights.quantised import RoundedOnLoad, Weight
from ninelives.weights.slices import slice_of_plain
from ninelives.weights.stored import Stored


class Int8(LoadTimeFormat):
    flag = "int8"
    bits = 8

    def held_bytes(self, out_features: int, in_features: int) -> int:
        return out_features * (in_features + SCALE_BYTES["int8"])

    def quantise(self, module: str, whole: Stored, outputs: Cut, inputs: Cut) -> Weight:
        return RoundedOnLoad.of(slice_of_plain(whole, outputs, inputs))


FORMAT = Int8()
