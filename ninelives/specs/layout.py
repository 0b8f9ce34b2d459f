"""Lists a checkpoint's tensors from its spec alone. A family whose tensors are not Llama's extends this."""

import math
import re
from collections.abc import Iterator
from typing import Literal

import msgspec

from ninelives.specs.model import ModelSpec
from ninelives.specs.quantisation import INPUTS_PER_WORD, QuantSpec
from ninelives.specs.sharding import Cut, Share

StoredDtype = Literal["float32", "bfloat16", "float16", "float8_e4m3fn", "int32"]
STORED_BYTES: dict[StoredDtype, int] = {
    "float32": 4,
    "bfloat16": 2,
    "float16": 2,
    "float8_e4m3fn": 1,
    "int32": 4,
}
# A "norm" is stored less the spec's `norm_offset`, and a "gain" as it is.
Role = Literal[
    "matrix", "norm", "gain", "vector", "fp8", "fp8 scales", "int4", "int4 scales", "zeros", "groups"
]
EACH_EXPERT = "*"  # in a name, stands for an expert's number
_ROUTERS_AND_GATES = (".mlp.gate", ".shared_expert_gate", ".in_proj_a", ".in_proj_b")


class Tensor(msgspec.Struct, frozen=True):
    """One tensor, or the same one of every expert."""

    name: str
    shape: tuple[int, ...]
    dtype: StoredDtype
    role: Role
    held_bytes: int  # by a worker, for one copy
    copies: int = 1
    inputs: Cut | None = None  # for scales: the inputs of their projection

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * STORED_BYTES[self.dtype]

    def names(self) -> list[str]:
        return [self.name.replace(EACH_EXPERT, str(expert)) for expert in range(self.copies)]


def is_int8(spec: ModelSpec, module: str) -> bool:
    """Routers and gates stay as they are stored: they are small, and a slight error changes much."""
    return spec.holds_int8 and not module.endswith(_ROUTERS_AND_GATES)


class Layout:
    """One rank's slices of the tensors of a Llama."""

    root = "model"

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

    def model(self) -> Iterator[Tensor]:
        spec = self.spec
        yield self.matrix(f"{self.root}.embed_tokens.weight", self.share.vocab.size, spec.hidden_size)
        for index in range(spec.num_layers):
            yield from self.layer(f"{self.root}.layers.{index}", index)
        yield self.norm(f"{self.root}.norm", spec.hidden_size)
        if not spec.tie_embeddings:
            yield self.matrix("lm_head.weight", self.share.vocab.size, spec.hidden_size)

    def layer(self, name: str, index: int) -> Iterator[Tensor]:
        yield from self.layer_norms(name)
        yield from self.attention(f"{name}.self_attn")
        yield from self.mlp(f"{name}.mlp", self.share.mlp)

    def layer_norms(self, name: str) -> Iterator[Tensor]:
        yield self.norm(f"{name}.input_layernorm", self.spec.hidden_size)
        yield self.norm(f"{name}.post_attention_layernorm", self.spec.hidden_size)

    def attention(self, name: str) -> Iterator[Tensor]:
        spec = self.spec
        hidden, q, kv = spec.hidden_size, spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        for part, width in {"q": q * (1 + spec.attention_gate), "k": kv, "v": kv}.items():
            yield from self.projection(f"{name}.{part}_proj", width, hidden, spec.qkv_bias)
        yield from self.projection(
            f"{name}.o_proj", hidden, self.share.heads.times(spec.head_dim), spec.out_bias
        )
        if spec.qk_norm:
            yield from (self.norm(f"{name}.{part}_norm", spec.head_dim) for part in "qk")

    def mlp(self, name: str, width: Cut) -> Iterator[Tensor]:
        hidden, bias = self.spec.hidden_size, self.spec.mlp_bias
        yield from self.projection(f"{name}.gate_proj", width.size, hidden, bias)
        yield from self.projection(f"{name}.up_proj", width.size, hidden, bias)
        yield from self.projection(f"{name}.down_proj", hidden, width, bias)

    def projection(self, name: str, width: int, depth: int | Cut, bias: bool = False) -> Iterator[Tensor]:
        """A module that is stored in the model's quantised format, unless config.json spares it."""
        inputs = Cut.all(depth) if isinstance(depth, int) else depth
        quant, first = self.spec.quant, name.replace(EACH_EXPERT, "0")
        if quant is None or any(pattern.match(first) for pattern in self._spared):
            yield self.matrix(f"{name}.weight", width, inputs.size)
        else:
            yield from _quantised(quant, name, width, inputs)
        if bias:
            yield self.vector(f"{name}.bias", width)

    def matrix(self, name: str, *shape: int) -> Tensor:
        dtype = self.spec.stored_dtype
        if is_int8(self.spec, name.removesuffix(".weight")):
            return Tensor(name, shape, dtype, "matrix", math.prod(shape[:-1]) * (shape[-1] + 4))
        return Tensor(name, shape, dtype, "matrix", math.prod(shape) * STORED_BYTES[dtype])

    def vector(self, name: str, *shape: int) -> Tensor:
        return Tensor(name, shape, self.spec.stored_dtype, "vector", 4 * math.prod(shape))

    def norm(self, name: str, width: int) -> Tensor:
        return Tensor(f"{name}.weight", (width,), self.spec.stored_dtype, "norm", 4 * width)


def _quantised(quant: QuantSpec, name: str, width: int, inputs: Cut) -> Iterator[Tensor]:
    """A worker holds one 32-bit word for each output and group, which is its scale and its zero point."""
    depth, group = inputs.size, quant.group_for(inputs.whole)
    groups = -(-inputs.whole // group) if quant.act_order else -(-depth // inputs.block(group))
    scales_bytes = 4 * width * groups
    if quant.method == "fp8":
        blocks = (-(-width // quant.block_rows), groups)
        yield Tensor(f"{name}.weight", (width, depth), "float8_e4m3fn", "fp8", width * depth)
        yield Tensor(
            f"{name}.weight_scale_inv", blocks, "bfloat16", "fp8 scales", scales_bytes, inputs=inputs
        )
    else:
        yield Tensor(
            f"{name}.qweight", (depth // INPUTS_PER_WORD, width), "int32", "int4", width * depth // 2
        )
        yield Tensor(f"{name}.scales", (groups, width), "float16", "int4 scales", scales_bytes, inputs=inputs)
        yield Tensor(f"{name}.qzeros", (groups, -(-width // INPUTS_PER_WORD)), "int32", "zeros", 0)
        yield Tensor(f"{name}.g_idx", (depth,), "int32", "groups", 4 * depth * quant.act_order)
