"""The Llama decoder. Other families extend it, and say only where they differ."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, Protocol

from ninelives.errors import InvariantError
from ninelives.kernels.interface import DeltaWeights, T
from ninelives.models.interface import Batch, DraftHead, Pools
from ninelives.models.loader import Block, Loader
from ninelives.models.rope import Angles
from ninelives.specs.model import ModelSpec
from ninelives.specs.sharding import Cut


def _no_recurrence(layer: int, weights: DeltaWeights[T], x: T) -> T:
    raise InvariantError("this pass has no recurrent layer")


@dataclass(frozen=True, slots=True)
class Staged(Generic[T]):
    """The operations that depend on a step's positions."""

    rotate: Callable[[T], T]
    attend: Callable[[int, T], T]
    recur: Callable[[int, DeltaWeights[T], T], T] = _no_recurrence


class Mixer(Protocol[T]):
    def __call__(self, x: T, staged: Staged[T], add: T) -> T:
        """Return what each token takes from those before it, plus `add`."""


class Attention(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T], name: str, index: int) -> None:
        q, kv = load.share.heads.times(spec.head_dim), load.share.kv_heads.times(spec.head_dim)
        widths = {
            f"{name}.q_proj": q.times(1 + spec.attention_gate),
            f"{name}.k_proj": kv,
            f"{name}.v_proj": kv,
        }
        self.index = index  # among the attention layers
        self.qkv = load.linear(widths, spec.hidden_size, bias=spec.qkv_bias)
        self.out = load.summed(load.linear({f"{name}.o_proj": spec.hidden_size}, q, bias=spec.out_bias))

    def __call__(self, x: T, staged: Staged[T], add: T) -> T:
        return self.out(staged.attend(self.index, staged.rotate(self.qkv(x))), add=add)


class Mlp(Generic[T]):
    """It gives this rank's part of the result, which `load.summed` completes."""

    def __init__(self, spec: ModelSpec, load: Loader[T], name: str, width: Cut) -> None:
        hidden, bias = spec.hidden_size, spec.mlp_bias
        self.swiglu = load.swiglu(f"{name}.gate_proj", f"{name}.up_proj", width, hidden, bias=bias)
        self.down = load.linear({f"{name}.down_proj": hidden}, width, bias=bias)

    def __call__(self, x: T, add: T | None = None) -> T:
        return self.down(self.swiglu(x), add=add)


class Layer(Generic[T]):
    def __init__(self, load: Loader[T], name: str, mixer: Mixer[T], mlp: Block[T]) -> None:
        self.mixer_norm, self.mixer = load.rms_norm(f"{name}.input_layernorm"), mixer
        self.mlp_norm, self.mlp = load.rms_norm(f"{name}.post_attention_layernorm"), load.summed(mlp)

    def __call__(self, x: T, staged: Staged[T]) -> T:
        x = self.mixer(self.mixer_norm(x), staged, add=x)
        return self.mlp(self.mlp_norm(x), add=x)


class Llama(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T], root: str = "model") -> None:
        self.spec = spec
        self.kernels = load.kernels
        self.angles = Angles(spec.rope, spec.rotary_dim)
        self.rotated_heads = load.share.heads.size + load.share.kv_heads.size
        self.embed, self.head = load.vocabulary(f"{root}.embed_tokens")
        self.layers = [self.load_layer(load, f"{root}.layers.{at}", at) for at in range(spec.num_layers)]
        self.norm = load.rms_norm(f"{root}.norm")
        self.draft_head: DraftHead[T] | None = None

    def load_layer(self, load: Loader[T], name: str, index: int) -> Callable[[T, Staged[T]], T]:
        return Layer(load, name, self.load_mixer(load, name, index), self.load_mlp(load, name, index))

    def load_mixer(self, load: Loader[T], layer: str, index: int) -> Mixer[T]:
        return Attention(self.spec, load, f"{layer}.self_attn", index)

    def load_mlp(self, load: Loader[T], layer: str, index: int) -> Block[T]:
        return Mlp(self.spec, load, f"{layer}.mlp", load.share.mlp)

    def stage(self, batch: Batch[T], pools: Pools[T]) -> Callable[[], T]:
        staged = self.stage_layers(batch, pools)

        def forward() -> T:
            x = self.embed(batch.tokens)
            for layer in self.layers:
                x = layer(x, staged)
            return self.norm(x)

        return forward

    def stage_layers(self, batch: Batch[T], pools: Pools[T]) -> Staged[T]:
        return Staged(self.rotation(batch), pools.kv.attention(batch.spans))

    def rotation(self, batch: Batch[T]) -> Callable[[T], T]:
        cos, sin = self.angles.at(batch.positions)
        return self.kernels.rope(cos, sin, self.rotated_heads, self.spec.head_dim)

    def logits(self, hidden: T) -> T:
        return self.head(hidden)


MODEL = Llama
