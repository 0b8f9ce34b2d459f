"""`--quantization int8`: plain weights are rounded as they load, with one scale for each output."""

from ninelives.specs.model import ModelSpec
from ninelives.weights.format import LoadTimeFormat
from ninelives.weights.quantised import RoundedOnLoad, Weight
from ninelives.weights.stored import Stored

_ROUTERS_AND_GATES = (".mlp.gate", ".shared_expert_gate", ".in_proj_a", ".in_proj_b")
_SCALE_BYTES = 4


class Int8(LoadTimeFormat):
    flags = ("int8",)
    bits = 8

    def is_chosen(self, spec: ModelSpec) -> bool:
        return spec.load_as == "int8"

    def applies_to(self, module: str) -> bool:
        """Routers and gates stay as they are stored: they are small, and a slight error changes much."""
        return not module.endswith(_ROUTERS_AND_GATES)

    def held_bytes(self, out_features: int, in_features: int) -> int:
        return out_features * (in_features + _SCALE_BYTES)

    def quantise(self, weight: Stored) -> Weight:
        return RoundedOnLoad.of(weight)


FORMAT = Int8()
