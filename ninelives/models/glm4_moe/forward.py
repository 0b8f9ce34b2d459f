"""The GLM-4 MoE decoder. After its first dense layers, each has a shared expert and routed ones."""

from typing import Generic

import numpy as np

from ninelives.kernels.interface import T
from ninelives.kernels.projections import Routing
from ninelives.models.glm4_moe.layout import Extras
from ninelives.models.llama.forward import Attention, Llama, Mixer, Mlp
from ninelives.models.loader import Block, Loader
from ninelives.models.qwen3.forward import NormedAttention
from ninelives.specs.model import ModelSpec


class MoeBlock(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T], name: str) -> None:
        count, shared = spec.experts.count, load.share.shared
        bias = load.floats(f"{name}.gate.e_score_correction_bias", count)
        gains = np.full(count, spec.read_extras(Extras).routed_scaling_factor, np.float32)
        self.router = load.linear({f"{name}.gate": count}, spec.hidden_size)
        self.shared = Mlp(spec, load, f"{name}.shared_experts", shared) if shared.size else None
        self.experts = load.experts(f"{name}.experts", Routing.of(spec.experts, bias, gains), spec.activation)

    def __call__(self, x: T, add: T | None = None) -> T:
        add = self.shared(x, add) if self.shared else add
        return self.experts(x, self.router(x), add)


class Glm4Moe(Llama[T]):
    def load_mixer(self, load: Loader[T], layer: str, index: int) -> Mixer[T]:
        attention = NormedAttention if self.spec.qk_norm else Attention
        return attention(self.spec, load, f"{layer}.self_attn", self.rope)

    def load_mlp(self, load: Loader[T], layer: str, index: int) -> Block[T]:
        if index in self.spec.experts.layers:
            return MoeBlock(self.spec, load, f"{layer}.mlp")
        return super().load_mlp(load, layer, index)


MODEL = Glm4Moe
