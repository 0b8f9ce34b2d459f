"""Lists a checkpoint's tensors from its spec alone. Each family extends this."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator

from ninelives.specs.model import ModelSpec
from ninelives.specs.quantisation import INPUTS_PER_WORD, QuantSpec
from ninelives.specs.sharding import Cut, Share
from ninelives.specs.tensors import EACH_EXPERT, STORED_BYTES, Tensor

_ROUTERS_AND_GATES = (".mlp.gate", ".shared_expert_gate", ".in_proj_a", ".in_proj_b")


def is_int8(spec: ModelSpec, module: str) -> bool:
    """Routers and gates stay as they are stored: they are small, and a slight error changes much."""
    return spec.holds_int8 and not module.endswith(_ROUTERS_AND_GATES)


class Layout(ABC):
    """One rank's slices of a model's tensors."""

    def __init__(self, spec: ModelSpec, share: Share) -> None:
        self.spec = share.narrow(spec)
        self.share = share
        self._spared = [re.compile(pattern) for pattern in spec.quant.spared] if spec.quant else []

    @staticmethod
    def is_skipped(spec: ModelSpec, name: str) -> bool:
        return (
            name.startswith(("model.visual.", "visual."))
            or (name.startswith("mtp.") and not spec.loads_mtp)
            or name.endswith("rotary_emb.inv_freq")
            or (spec.tie_embeddings and name == "lm_head.weight")
        )

    @abstractmethod
    def model(self) -> Iterator[Tensor]:
        """Yield every tensor of the published checkpoint."""

    def projection(
        self, name: str, out_features: int, in_features: int | Cut, bias: bool = False
    ) -> Iterator[Tensor]:
        """A module that is stored in the model's quantised format, unless config.json spares it."""
        inputs = Cut.all(in_features) if isinstance(in_features, int) else in_features
        quant, first = self.spec.quant, name.replace(EACH_EXPERT, "0")
        if quant is None or any(pattern.match(first) for pattern in self._spared):
            yield self.matrix(f"{name}.weight", out_features, inputs.size)
        else:
            yield from _quantised(quant, name, out_features, inputs)
        if bias:
            yield self.vector(f"{name}.bias", out_features)

    def matrix(self, name: str, *shape: int) -> Tensor:
        dtype = self.spec.stored_dtype
        if is_int8(self.spec, name.removesuffix(".weight")):
            return Tensor(name, shape, dtype, "matrix", math.prod(shape[:-1]) * (shape[-1] + 4))
        return Tensor(name, shape, dtype, "matrix", math.prod(shape) * STORED_BYTES[dtype])

    def vector(self, name: str, *shape: int) -> Tensor:
        return Tensor(name, shape, self.spec.stored_dtype, "vector", 4 * math.prod(shape))

    def norm(self, name: str, size: int) -> Tensor:
        return Tensor(f"{name}.weight", (size,), self.spec.stored_dtype, "norm", 4 * size)


def _quantised(quant: QuantSpec, name: str, out_features: int, inputs: Cut) -> Iterator[Tensor]:
    """A worker holds one 32-bit word for each output and group, which is its scale and its zero point."""
    in_features, group = inputs.size, quant.group_for(inputs.whole)
    groups = -(-inputs.whole // group) if quant.act_order else -(-in_features // inputs.block(group))
    scales_bytes = 4 * out_features * groups
    if quant.method == "fp8":
        blocks = (-(-out_features // quant.block_rows), groups)
        yield Tensor(
            f"{name}.weight", (out_features, in_features), "float8_e4m3fn", "fp8", out_features * in_features
        )
        yield Tensor(
            f"{name}.weight_scale_inv", blocks, "bfloat16", "fp8 scales", scales_bytes, inputs=inputs
        )
    else:
        yield Tensor(
            f"{name}.qweight",
            (in_features // INPUTS_PER_WORD, out_features),
            "int32",
            "int4",
            out_features * in_features // 2,
        )
        yield Tensor(
            f"{name}.scales", (groups, out_features), "float16", "int4 scales", scales_bytes, inputs=inputs
        )
        yield Tensor(f"{name}.qzeros", (groups, -(-out_features // INPUTS_PER_WORD)), "int32", "zeros", 0)
        yield Tensor(f"{name}.g_idx", (in_features,), "int32", "groups", 4 * in_features * quant.act_order)
