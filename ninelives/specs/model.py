"""The shapes of a model, whatever its family."""

from typing import Annotated, Literal, TypeVar

import msgspec

from ninelives.specs.pooling import PoolingSpec
from ninelives.specs.quantisation import QuantSpec
from ninelives.specs.vision import VisionSpec

Dtype = Literal["float32", "bfloat16", "float16"]
DTYPE_BYTES: dict[Dtype, int] = {"float32": 4, "bfloat16": 2, "float16": 2}
KvDtype = Literal[Dtype, "float8_e4m3fn"]
KV_BYTES: dict[KvDtype, int] = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1}
# The second is GELU in its tanh approximation. The third is gpt-oss's, which `kernels.projections` defines.
Activation = Literal["silu", "gelu_tanh", "swiglu_oai"]
Scoring = Literal["softmax", "sigmoid"]  # what turns a router's logits into the experts' weights
Size = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]
_Extras = TypeVar("_Extras")
_BY_LAYER = ("num_heads", "num_kv_heads", "head_dim", "window")


class RopeSpec(msgspec.Struct, frozen=True, kw_only=True):
    """Rotary embeddings. The fields are named as in transformers' `rope_parameters`."""

    rope_theta: Positive
    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    factor: Positive = 1.0
    original_max_position_embeddings: Count = 0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    truncate: bool = True
    attention_factor: float = 1.0  # multiplies the cosines and sines


class AttentionSpec(msgspec.Struct, frozen=True, kw_only=True):
    """Attention layers of one shape. They keep a key and a value for each token, in pages."""

    layers: tuple[int, ...]
    num_heads: Size
    num_kv_heads: Size
    head_dim: Size
    window: Count = 0  # a token attends to so many positions, its own included; 0 for the whole log
    dtype: KvDtype | None = None  # of the keys and values, if it is not the worker's

    def bytes_per_token(self, dtype: Dtype) -> int:
        return 2 * len(self.layers) * self.num_kv_heads * self.head_dim * KV_BYTES[self.dtype or dtype]


class RecurrentSpec(msgspec.Struct, frozen=True, kw_only=True):
    """Gated DeltaNet layers. They keep one state for a whole log, in a slot."""

    layers: tuple[int, ...] = ()
    key_heads: Size = 1
    value_heads: Size = 1
    key_dim: Size = 1
    value_dim: Size = 1
    taps: Size = 1  # of the convolution

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """The width of [q | k | v], which is what the convolution sees."""
        return 2 * self.key_heads * self.key_dim + self.value_width

    @property
    def input_width(self) -> int:
        """The width of [q | k | v | z | b | a], which is what a layer's projection gives."""
        return self.channels + self.value_width + 2 * self.value_heads

    def bytes_per_slot(self, dtype: Dtype) -> int:
        """Each layer has fp32 matrices, and a convolution window in `dtype`."""
        window_bytes = (self.taps - 1) * self.channels * DTYPE_BYTES[dtype]
        return len(self.layers) * (4 * self.key_dim * self.value_width + window_bytes)


CacheGroup = AttentionSpec | RecurrentSpec
"""Layers that keep the same kind of state about a request, and so share a pool."""


class ExpertsSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The layers with routed experts. Every other layer has one MLP."""

    layers: tuple[int, ...] = ()
    count: Size = 1
    per_token: Size = 1
    width: Size = 1
    shared_width: Count = 0  # 0 for no shared expert
    scoring: Scoring = "softmax"
    renormalise: bool = True  # the chosen experts' weights sum to 1
    biased_choice: bool = False  # a learned bias is added to the scores, only to choose the experts
    groups: Size = 1  # of neighbouring experts
    top_groups: Size = 1  # a token chooses only among so many of them
    has_gains: bool = False  # the chosen experts' weights are scaled, after they are renormalised
    has_biases: bool = False  # on each expert's three projections


class ModelSpec(msgspec.Struct, frozen=True, kw_only=True):
    family: str  # its folder in `models`
    vocab_size: Size
    hidden_size: Size
    num_layers: Size
    num_heads: Size
    num_kv_heads: int
    head_dim: Size
    rotary_dim: int  # the leading part of a head that is rotated
    mlp_width: Count  # 0 where every layer has experts
    norm_eps: Annotated[float, msgspec.Meta(ge=0)]
    rope: RopeSpec
    max_length: Size
    tie_embeddings: bool
    stored_dtype: Dtype
    activation: Activation = "silu"  # of the MLPs and the experts
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    attention_gate: bool = False
    norm_offset: float = 0.0  # added to the stored weights of the RMS norms
    window: Count = 0  # as in `AttentionSpec`
    attention_sinks: bool = False
    attention_soft_cap: float = 0.0
    other_attention: tuple[AttentionSpec, ...] = ()  # layers whose heads or window are not those above
    shared_kv: tuple[tuple[int, int], ...] = ()  # a layer that stores nothing, and the one whose KV it reads
    kv_dtype: KvDtype | None = None  # of every group that has none of its own
    recurrent: RecurrentSpec = RecurrentSpec()
    experts: ExpertsSpec = ExpertsSpec()
    quant: QuantSpec | None = None
    mtp_layers: Count = 0
    loads_mtp: bool = False  # the MTP head makes drafts, so its weights and its layer of KV are held
    load_as: Literal["int8", "fp8", "int4"] | None = None  # quantises plain matrices as they load
    has_int8_tables: bool = False  # beside int4, the embedding and the head get int8, which needs the CPU
    vision: VisionSpec | None = None  # None also if the checkpoint's tower is not to be loaded
    is_encoder: bool = False  # every token sees all the others, so nothing is cached and no input is cut
    pooling: PoolingSpec | None = None  # None for a model that generates
    extras: str = "{}"  # what only its family knows of, as JSON

    def read_extras(self, kind: type[_Extras]) -> _Extras:
        return msgspec.json.decode(self.extras, type=kind)

    @property
    def attention_layers(self) -> int:
        return self.num_layers - len(self.recurrent.layers)

    @property
    def attention_groups(self) -> list[AttentionSpec]:
        """The groups of layers that store keys and values. The draft head counts as one more layer."""
        if self.is_encoder:
            return []
        others = set(self.recurrent.layers).union(*(group.layers for group in self.other_attention))
        layers = tuple(layer for layer in range(self.num_layers + self.loads_mtp) if layer not in others)
        own = AttentionSpec(layers=layers, **{name: getattr(self, name) for name in _BY_LAYER})
        readers = dict(self.shared_kv)
        return [
            msgspec.structs.replace(group, layers=storing, dtype=group.dtype or self.kv_dtype)
            for group in (own, *self.other_attention)
            if (storing := tuple(layer for layer in group.layers if layer not in readers))
        ]

    @property
    def largest_window(self) -> int:
        """The largest sliding window, or 0 if no layer has one."""
        return max((group.window for group in self.attention_groups), default=0)

    @property
    def cache_groups(self) -> list[CacheGroup]:
        """Each layer of a decoder is in exactly one, unless it reads another's KV."""
        return [*self.attention_groups, *([self.recurrent] if self.recurrent.layers else [])]

    def of_layer(self, layer: int) -> "ModelSpec":
        """The spec as one layer sees it, with its own heads and window."""
        for group in self.other_attention:
            if layer in group.layers:
                heads = {name: getattr(group, name) for name in _BY_LAYER}
                return msgspec.structs.replace(self, other_attention=(), **heads)
        return self

    def kv_bytes_per_token(self, dtype: Dtype) -> int:
        return sum(group.bytes_per_token(dtype) for group in self.attention_groups)

    def state_bytes(self, dtype: Dtype) -> int:
        return self.recurrent.bytes_per_slot(dtype)
