"""The gpt-oss decoder: attention with sinks, then routed experts."""

from dataclasses import replace
from typing import Generic

from ninelives.kernels.interface import T
from ninelives.kernels.projections import Routing
from ninelives.models.llama.forward import Attention, Llama, Mixer
from ninelives.models.loader import Block, Loader
from ninelives.specs.model import ModelSpec


class MoeBlock(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T], name: str) -> None:
        self.router = load.linear({f"{name}.router": spec.experts.count}, spec.hidden_size, bias=True)
        self.experts = load.interleaved_experts(f"{name}.experts", Routing.of(spec.experts), spec.activation)

    def __call__(self, x: T, add: T | None = None) -> T:
        return self.experts(x, self.router(x), add)


class GptOss(Llama[T]):
    def load_mixer(self, load: Loader[T], layer: str, index: int) -> Mixer[T]:
        attention = Attention(self.spec.of_layer(index), load, f"{layer}.self_attn", self.rope)
        sinks = load.floats(f"{layer}.self_attn.sinks", load.share.heads)
        attention.options = replace(attention.options, sinks=load.kernels.send(sinks))
        return attention

    def load_mlp(self, load: Loader[T], layer: str, index: int) -> Block[T]:
        return MoeBlock(self.spec, load, f"{layer}.mlp")


MODEL = GptOss
