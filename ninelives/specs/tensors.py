"""The tensors of a model's published checkpoint, worked out from its spec alone.

This is a forecast, for sizing memory and for dummy weights. The loader goes by the tensors that it finds.
"""

import math
import re
from collections.abc import Iterator
from typing import Literal

import msgspec

from ninelives.specs.model import ModelSpec, VisionSpec
from ninelives.specs.quantisation import INPUTS_PER_WORD, QuantSpec
from ninelives.specs.sharding import Cut, Share, share_out

StoredDtype = Literal["float32", "bfloat16", "float16", "float8_e4m3fn", "int32"]
STORED_BYTES: dict[StoredDtype, int] = {
    "float32": 4,
    "bfloat16": 2,
    "float16": 2,
    "float8_e4m3fn": 1,
    "int32": 4,
}
Role = Literal["matrix", "norm", "vector", "fp8", "fp8 scales", "int4", "int4 scales", "zeros", "groups"]
TEXT_ROOT, NESTED_ROOT = "model", "model.language_model"
_DECIDING = (".mlp.gate", ".shared_expert_gate", ".in_proj_a", ".in_proj_b")
_EACH = "*"  # stands for an expert's number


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
        return [self.name.replace(_EACH, str(expert)) for expert in range(self.copies)]


def is_skipped(spec: ModelSpec, name: str) -> bool:
    """Tell whether a checkpoint may hold this tensor although text generation has no use for it."""
    return (
        name.startswith(("model.visual.", "visual."))
        or (name.startswith("mtp.") and not spec.loads_mtp)
        or name.endswith("rotary_emb.inv_freq")
        or (spec.tie_embeddings and name == "lm_head.weight")
    )


def is_int8(spec: ModelSpec, module: str) -> bool:
    """Routers and gates stay as they are stored: they are small, and a slight error changes much."""
    return spec.holds_int8 and not module.endswith(_DECIDING)


def manifest(spec: ModelSpec, share: Share | None = None) -> list[Tensor]:
    """List what the loader expects, and what it knowingly skips. A worker holds no bytes of the latter.

    With a share, the tensors are that rank's slices.
    """
    return [
        msgspec.structs.replace(tensor, held_bytes=0) if is_skipped(spec, tensor.name) else tensor
        for tensor in _Layout(spec, share or share_out(spec, 1)[0]).model()
    ]


def weight_bytes(spec: ModelSpec, share: Share | None = None) -> int:
    """The memory that a worker's weights take."""
    return sum(tensor.copies * tensor.held_bytes for tensor in manifest(spec, share))


class _Layout:
    def __init__(self, spec: ModelSpec, share: Share) -> None:
        self._spec = share.narrow(spec)
        self._share = share
        self._spared = [re.compile(pattern) for pattern in spec.quant.spared] if spec.quant else []

    def model(self) -> Iterator[Tensor]:
        spec, root = self._spec, NESTED_ROOT if self._spec.vision else TEXT_ROOT
        yield self._matrix(f"{root}.embed_tokens.weight", self._share.vocab.size, spec.hidden_size)
        for index in range(spec.num_layers):
            name = f"{root}.layers.{index}"
            yield from self._layer(name, index in spec.recurrent.layers, index in spec.experts.layers)
        yield self._norm(f"{root}.norm", spec.hidden_size)
        if not spec.tie_embeddings:
            yield self._matrix("lm_head.weight", self._share.vocab.size, spec.hidden_size)
        if spec.mtp_layers:
            yield from self._mtp()
        if spec.vision:
            yield from self._vision(spec.vision)

    def _layer(self, name: str, is_recurrent: bool, is_routed: bool) -> Iterator[Tensor]:
        spec = self._spec
        yield self._norm(f"{name}.input_layernorm", spec.hidden_size)
        yield self._norm(f"{name}.post_attention_layernorm", spec.hidden_size)
        yield from (
            self._delta(f"{name}.linear_attn") if is_recurrent else self._attention(f"{name}.self_attn")
        )
        yield from self._routed(f"{name}.mlp") if is_routed else self._mlp(f"{name}.mlp", self._share.mlp)

    def _attention(self, name: str) -> Iterator[Tensor]:
        spec = self._spec
        hidden, q, kv = spec.hidden_size, spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        for part, width in {"q": q * (1 + spec.attention_gate), "k": kv, "v": kv}.items():
            yield from self._projection(f"{name}.{part}_proj", width, hidden, spec.qkv_bias)
        yield from self._projection(
            f"{name}.o_proj", hidden, self._share.heads.times(spec.head_dim), spec.out_bias
        )
        if spec.qk_norm:
            yield from (self._norm(f"{name}.{part}_norm", spec.head_dim) for part in "qk")

    def _delta(self, name: str) -> Iterator[Tensor]:
        hidden, shape = self._spec.hidden_size, self._spec.recurrent
        yield from self._projection(f"{name}.in_proj_qkv", shape.channels, hidden)
        yield from self._projection(f"{name}.in_proj_z", shape.value_width, hidden)
        yield from (self._matrix(f"{name}.in_proj_{part}.weight", shape.value_heads, hidden) for part in "ab")
        yield from self._projection(
            f"{name}.out_proj", hidden, self._share.value_heads.times(shape.value_dim)
        )
        yield self._vector(f"{name}.conv1d.weight", shape.channels, 1, shape.taps)
        yield self._vector(f"{name}.dt_bias", shape.value_heads)
        yield Tensor(f"{name}.A_log", (shape.value_heads,), "float32", "vector", 4 * shape.value_heads)
        yield Tensor(f"{name}.norm.weight", (shape.value_dim,), "float32", "norm", 4 * shape.value_dim)

    def _mlp(self, name: str, width: Cut) -> Iterator[Tensor]:
        hidden, bias = self._spec.hidden_size, self._spec.mlp_bias
        yield from self._projection(f"{name}.gate_proj", width.size, hidden, bias)
        yield from self._projection(f"{name}.up_proj", width.size, hidden, bias)
        yield from self._projection(f"{name}.down_proj", hidden, width, bias)

    def _routed(self, name: str) -> Iterator[Tensor]:
        spec, experts, held = self._spec, self._spec.experts, self._share.experts.size
        yield self._matrix(f"{name}.gate.weight", experts.count, spec.hidden_size)
        if experts.shared_width:
            yield from self._mlp(f"{name}.shared_expert", self._share.shared)
            yield self._matrix(f"{name}.shared_expert_gate.weight", 1, spec.hidden_size)
        # Only the main layers of an unquantised Qwen3.5 are published fused.
        if spec.recurrent.layers and not spec.quant and not name.startswith("mtp."):
            prefix = f"{name}.experts"
            yield self._matrix(f"{prefix}.gate_up_proj", held, 2 * experts.width, spec.hidden_size)
            yield self._matrix(f"{prefix}.down_proj", held, spec.hidden_size, experts.width)
        else:
            for tensor in self._mlp(f"{name}.experts.{_EACH}", self._share.expert):
                yield msgspec.structs.replace(tensor, copies=held)

    def _mtp(self) -> Iterator[Tensor]:
        spec = self._spec
        yield self._matrix("mtp.fc.weight", spec.hidden_size, 2 * spec.hidden_size)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            yield self._norm(f"mtp.{name}", spec.hidden_size)
        for index in range(spec.mtp_layers):
            yield from self._layer(f"mtp.layers.{index}", False, bool(spec.experts.layers))

    def _vision(self, vision: VisionSpec) -> Iterator[Tensor]:
        width, inner, patch = vision.hidden_size, vision.intermediate_size, vision.patch_size
        merged = width * vision.spatial_merge_size**2
        block = {
            "norm1": (width,),
            "norm2": (width,),
            "attn.qkv": (3 * width, width),
            "attn.proj": (width, width),
            "mlp.linear_fc1": (inner, width),
            "mlp.linear_fc2": (width, inner),
        }
        modules = {
            "patch_embed.proj": (width, vision.in_channels, vision.temporal_patch_size, patch, patch),
            **{f"blocks.{i}.{name}": shape for i in range(vision.depth) for name, shape in block.items()},
            "merger.norm": (width,),
            "merger.linear_fc1": (merged, merged),
            "merger.linear_fc2": (vision.out_hidden_size, merged),
        }
        yield self._matrix("model.visual.pos_embed.weight", vision.num_position_embeddings, width)
        for name, shape in modules.items():
            yield self._matrix(f"model.visual.{name}.weight", *shape)
            yield self._vector(f"model.visual.{name}.bias", shape[0])

    def _projection(self, name: str, width: int, depth: int | Cut, bias: bool = False) -> Iterator[Tensor]:
        inputs = Cut.all(depth) if isinstance(depth, int) else depth
        quant, first = self._spec.quant, name.replace(_EACH, "0")
        if quant is None or any(pattern.match(first) for pattern in self._spared):
            yield self._matrix(f"{name}.weight", width, inputs.size)
        else:
            yield from _quantised(quant, name, width, inputs)
        if bias:
            yield self._vector(f"{name}.bias", width)

    def _matrix(self, name: str, *shape: int) -> Tensor:
        dtype = self._spec.stored_dtype
        if is_int8(self._spec, name.removesuffix(".weight")):
            return Tensor(name, shape, dtype, "matrix", math.prod(shape[:-1]) * (shape[-1] + 4))
        return Tensor(name, shape, dtype, "matrix", math.prod(shape) * STORED_BYTES[dtype])

    def _vector(self, name: str, *shape: int) -> Tensor:
        return Tensor(name, shape, self._spec.stored_dtype, "vector", 4 * math.prod(shape))

    def _norm(self, name: str, width: int) -> Tensor:
        return Tensor(f"{name}.weight", (width,), self._spec.stored_dtype, "norm", 4 * width)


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
