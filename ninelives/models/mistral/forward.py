"""The Mistral decoder: Llama's, but Ministral 3 sharpens its attention at far positions."""

import numpy as np
from numpy.typing import NDArray

from ninelives.kernels.batch import ForwardBatch
from ninelives.kernels.interface import Floats, Kernels, T
from ninelives.models.interface import KvLayer
from ninelives.models.llama.forward import Attention, Llama, Mixer
from ninelives.models.loader import Loader
from ninelives.models.mistral.layout import NESTED_NAMES, Extras
from ninelives.models.rope import Rope
from ninelives.specs.model import ModelSpec


class QueryScale(Rope[T]):
    """Scales by position, as a rotation by no angle."""

    def __init__(self, kernels: Kernels[T], spec: ModelSpec) -> None:
        super().__init__(kernels, spec.rope, spec.head_dim, spec.max_length)
        self._extras, self._pairs = spec.read_extras(Extras), spec.head_dim // 2

    def rows_for(self, positions: Floats) -> NDArray[np.float64]:
        scales = 1 + self._extras.beta * np.log1p(positions.astype(float) // self._extras.period)
        return np.outer(scales, np.repeat([1.0, 0.0], self._pairs))


class ScaledAttention(Attention[T]):
    def __init__(
        self, spec: ModelSpec, load: Loader[T], name: str, rope: Rope[T], scale: QueryScale[T]
    ) -> None:
        super().__init__(spec, load, name, rope)
        self.scale_queries = scale.of_heads(load.share.heads_of(spec)[0].size, spec.head_dim)

    def __call__(self, x: T, batch: ForwardBatch, cache: KvLayer[T], add: T) -> T:
        qkv = self.qkv(x)
        qkv = self.scale_queries(qkv, batch)
        qkv = self.rope(qkv, batch)
        y = cache.attend(qkv, batch, self.options)
        return self.out(y, add=add)


class Mistral(Llama[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T]) -> None:
        extras = spec.read_extras(Extras)
        self.query_scale = QueryScale(load.kernels, spec) if extras.beta else None
        nested = (names for names in NESTED_NAMES if load.has(f"{names[0]}.embed_tokens.weight"))
        root, head = next(nested, ("model", "lm_head"))
        is_tied = extras.may_tie and not load.has_weight(head)
        super().__init__(spec, load, root, None if is_tied else head)

    def load_mixer(self, load: Loader[T], layer: str, index: int) -> Mixer[T]:
        if self.query_scale is None:
            return super().load_mixer(load, layer, index)
        spec = self.spec.of_layer(index)
        return ScaledAttention(spec, load, f"{layer}.self_attn", self.rope, self.query_scale)

    def extend_to(self, length: int) -> None:
        super().extend_to(length)
        if self.query_scale:
            self.query_scale.extend_to(length)


MODEL = Mistral
