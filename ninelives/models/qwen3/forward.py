"""The Qwen3, Qwen3-VL and Qwen3.5 decoders: attention or Gated DeltaNet, then one MLP or routed experts."""

from dataclasses import replace
from typing import Generic

import numpy as np

from ninelives.errors import StartupError
from ninelives.kernels.batch import ForwardBatch
from ninelives.kernels.interface import DeltaWeights, T
from ninelives.kernels.projections import Routing
from ninelives.models.interface import KvLayer, LayerCaches, StateLayer
from ninelives.models.llama.forward import Attention, Layer, Llama, Mixer, Mlp
from ninelives.models.loader import Block, Loader
from ninelives.models.qwen3.layout import NESTED_ROOT
from ninelives.models.qwen3.tower import QwenTower
from ninelives.models.rope import Rope
from ninelives.specs.model import ModelSpec
from ninelives.specs.sharding import Cut
from ninelives.weights.slices import Outputs


class NormedAttention(Attention[T]):
    """Each head of q and k is normed. Qwen3.5 also gates the result."""

    def __init__(
        self, spec: ModelSpec, load: Loader[T], name: str, rope: Rope[T], *, skips_first: bool = False
    ) -> None:
        super().__init__(spec, load, name, rope)
        dim = spec.head_dim
        heads, kv_heads = (cut.size for cut in load.share.heads_of(spec))
        gains = [load.floats(f"{name}.{part}_norm.weight", dim) + spec.norm_offset for part in "qk"]
        self.kernels = load.kernels
        self.is_gated = spec.attention_gate
        self.options = replace(self.options, skip_first=skips_first)
        self.norm = self.kernels.head_norm(np.repeat(gains, [heads, kv_heads], 0), spec.norm_eps)
        # A gated q_proj gives each head's query, then that head's gate.
        pairs = np.arange(2 * heads * dim).reshape(heads, 2, dim)
        self.qkv_columns = np.concatenate([pairs[:, 0].ravel(), pairs.size + np.arange(2 * kv_heads * dim)])
        self.gate_columns = pairs[:, 1].ravel()

    def __call__(self, x: T, batch: ForwardBatch, cache: KvLayer[T], add: T) -> T:
        projected = self.qkv(x)
        qkv = self.rope(self.heads(projected), batch)
        y = cache.attend(qkv, batch, self.options)
        if self.is_gated:
            y = self.kernels.sigmoid_gate(y, self.kernels.columns(projected, self.gate_columns))
        return self.out(y, add=add)

    def heads(self, projected: T) -> T:
        """Return [q | k | v], normed and not yet rotated."""
        return self.norm(self.kernels.columns(projected, self.qkv_columns) if self.is_gated else projected)


class DeltaNet(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T], name: str) -> None:
        shape, upload = spec.recurrent, load.kernels.upload
        heads, keys = load.share.value_heads, load.share.key_heads.times(shape.key_dim)
        values = heads.times(shape.value_dim)
        channels = [keys, keys, values]
        widths: dict[str, Outputs] = {"qkv": channels, "z": values, "b": heads, "a": heads}
        log_rates, biases = (load.floats(f"{name}.{part}", heads) for part in ("A_log", "dt_bias"))
        self.weights = DeltaWeights(
            taps=upload(load.floats(f"{name}.conv1d.weight", channels, 1, shape.taps)[:, 0].T),
            decay=upload(np.stack([np.exp(log_rates), biases])),
            gain=upload(load.floats(f"{name}.norm.weight", shape.value_dim)[None]),
            eps=spec.norm_eps,
        )
        modules = {f"{name}.in_proj_{part}": width for part, width in widths.items()}
        self.project = load.linear(modules, spec.hidden_size)
        self.out = load.summed(load.linear({f"{name}.out_proj": spec.hidden_size}, values))

    def __call__(self, x: T, batch: ForwardBatch, cache: StateLayer[T], add: T) -> T:
        projected = self.project(x)
        y = cache.recur(projected, batch, self.weights)
        return self.out(y, add=add)


class SharedExpert(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T], name: str, width: Cut) -> None:
        self.kernels = load.kernels
        self.mlp = Mlp(spec, load, name, width)
        self.gate = load.linear({f"{name}_gate": 1}, spec.hidden_size)

    def __call__(self, x: T, add: T | None = None) -> T:
        # The gate is one number a token, so it may come before the linear `down`.
        return self.mlp.down(self.kernels.sigmoid_gate(self.mlp.glu(x), self.gate(x)), add=add)


class MoeBlock(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T], name: str) -> None:
        hidden, shared = spec.hidden_size, load.share.shared
        self.router = load.linear({f"{name}.gate": spec.experts.count}, hidden)
        self.shared = SharedExpert(spec, load, f"{name}.shared_expert", shared) if shared.size else None
        self.experts = load.experts(f"{name}.experts", Routing.of(spec.experts), spec.activation)

    def __call__(self, x: T, add: T | None = None) -> T:
        add = self.shared(x, add) if self.shared else add
        return self.experts(x, self.router(x), add)


def feed_forward(spec: ModelSpec, load: Loader[T], name: str, is_routed: bool) -> Block[T]:
    return MoeBlock(spec, load, name) if is_routed else Mlp(spec, load, name, load.share.mlp)


class Qwen3(Llama[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T]) -> None:
        is_nested = load.has(f"{NESTED_ROOT}.embed_tokens.weight")
        tower = QwenTower(spec, spec.vision, load) if spec.vision else None  # first, as it may be missing
        super().__init__(spec, load, NESTED_ROOT if is_nested else "model")
        self.tower = tower
        if spec.loads_mtp:
            self.draft_head = Mtp(self, load)

    def load_mixer(self, load: Loader[T], layer: str, index: int) -> Mixer[T]:
        if index in self.spec.recurrent.layers:
            return DeltaNet(self.spec, load, f"{layer}.linear_attn")
        return NormedAttention(self.spec.of_layer(index), load, f"{layer}.self_attn", self.rope)

    def load_mlp(self, load: Loader[T], layer: str, index: int) -> Block[T]:
        return feed_forward(self.spec, load, f"{layer}.mlp", index in self.spec.experts.layers)


class Mtp(Generic[T]):
    """Qwen3.5's draft head: one more attention layer. Position 0 has no state before it, and so no entry."""

    def __init__(self, model: Qwen3[T], load: Loader[T]) -> None:
        spec, hidden, name = model.spec, model.spec.hidden_size, "mtp.layers.0"
        if not load.has_weight("mtp.fc"):
            raise StartupError(
                "The speculative method mtp needs the mtp.* head, and this checkpoint has no mtp.fc.weight; "
                "use the method ngram."
            )
        self.model = model
        self.token_norm = load.rms_norm("mtp.pre_fc_norm_embedding")
        self.previous_norm = load.rms_norm("mtp.pre_fc_norm_hidden")
        self.fc = load.linear({"mtp.fc": hidden}, 2 * hidden)
        self.attention = NormedAttention(spec, load, f"{name}.self_attn", model.rope, skips_first=True)
        mlp = feed_forward(spec, load, f"{name}.mlp", bool(spec.experts.layers))
        self.layer = Layer(load, name, self.attention, mlp)
        self.norm = load.rms_norm("mtp.norm")

    def remember(self, batch: ForwardBatch, previous: T, caches: LayerCaches) -> None:
        x = self.layer.mixer_norm(self._entries(batch, previous))
        qkv = self.attention.heads(self.attention.qkv(x))
        caches[-1].store(self.attention.rope(qkv, batch), batch, self.attention.options)

    def predict(self, batch: ForwardBatch, previous: T, caches: LayerCaches) -> T:
        return self.norm(self.layer(self._entries(batch, previous), batch, caches[-1]))

    def _entries(self, batch: ForwardBatch, previous: T) -> T:
        tokens = self.token_norm(self.model.embeddings(batch))
        return self.fc(self.model.kernels.join(tokens, self.previous_norm(previous)))


MODEL = Qwen3
