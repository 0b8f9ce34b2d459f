"""The Qwen3 and Qwen3.5 decoders. A layer has attention or Gated DeltaNet, then one MLP or routed experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic

import numpy as np

from ninelives.errors import InvariantError, StartupError
from ninelives.gpu.kernels.interface import DeltaWeights, T
from ninelives.gpu.models.interface import Batch, Pools
from ninelives.gpu.models.rope import Angles
from ninelives.gpu.weights.loader import Block, Loader
from ninelives.gpu.weights.slices import Rows
from ninelives.specs.model import ModelSpec
from ninelives.specs.sharding import Cut
from ninelives.specs.tensors import NESTED_ROOT, TEXT_ROOT


@dataclass(frozen=True, slots=True)
class Step(Generic[T]):
    """The operations that depend on a step's positions."""

    rotate: Callable[[T], T]
    attend: Callable[[int, T], T]
    recur: Callable[[int, DeltaWeights[T], T], T]


class Attention(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T], name: str, index: int) -> None:
        dim, hidden = spec.head_dim, spec.hidden_size
        heads, kv_heads = load.share.heads, load.share.kv_heads
        q, kv = heads.times(dim), kv_heads.times(dim)
        widths = {
            f"{name}.q_proj": q.times(1 + spec.attention_gate),
            f"{name}.k_proj": kv,
            f"{name}.v_proj": kv,
        }
        gains = [load.floats(f"{name}.{part}_norm.weight", dim) + spec.norm_offset for part in "qk"]
        self.kernels = load.kernels
        self.index = index  # among the attention layers
        self.is_gated = spec.attention_gate
        self.qkv = load.linear(widths, hidden, bias=spec.qkv_bias)
        self.norm = self.kernels.head_norm(np.repeat(gains, [heads.size, kv_heads.size], 0), spec.norm_eps)
        self.out = load.summed(load.linear({f"{name}.o_proj": hidden}, q, bias=spec.out_bias))
        # A gated q_proj gives each head's query, then that head's gate.
        pairs = np.arange(2 * q.size).reshape(heads.size, 2, dim)
        self.qkv_columns = np.concatenate([pairs[:, 0].ravel(), 2 * q.size + np.arange(2 * kv.size)])
        self.gate_columns = pairs[:, 1].ravel()

    def __call__(self, x: T, step: Step[T], add: T) -> T:
        projected = self.qkv(x)
        y = step.attend(self.index, step.rotate(self.heads(projected)))
        if self.is_gated:
            y = self.kernels.sigmoid_gate(y, self.kernels.columns(projected, self.gate_columns))
        return self.out(y, add=add)

    def heads(self, projected: T) -> T:
        """Return [q | k | v], normed and not yet rotated."""
        return self.norm(self.kernels.columns(projected, self.qkv_columns) if self.is_gated else projected)


class DeltaNet(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T], name: str, index: int) -> None:
        shape, upload = spec.recurrent, load.kernels.upload
        heads, keys = load.share.value_heads, load.share.key_heads.times(shape.key_dim)
        values = heads.times(shape.value_dim)
        channels = [keys, keys, values]
        widths: dict[str, Rows] = {"qkv": channels, "z": values, "b": heads, "a": heads}
        log_rates, biases = (load.floats(f"{name}.{part}", heads) for part in ("A_log", "dt_bias"))
        self.index = index  # among the recurrent layers
        self.weights = DeltaWeights(
            taps=upload(load.floats(f"{name}.conv1d.weight", channels, 1, shape.taps)[:, 0].T),
            decay=upload(np.stack([np.exp(log_rates), biases])),
            gain=upload(load.floats(f"{name}.norm.weight", shape.value_dim)[None]),
            eps=spec.norm_eps,
        )
        modules = {f"{name}.in_proj_{part}": width for part, width in widths.items()}
        self.project = load.linear(modules, spec.hidden_size)
        self.out = load.summed(load.linear({f"{name}.out_proj": spec.hidden_size}, values))

    def __call__(self, x: T, step: Step[T], add: T) -> T:
        return self.out(step.recur(self.index, self.weights, self.project(x)), add=add)


class Mlp(Generic[T]):
    def __init__(self, load: Loader[T], name: str, hidden: int, width: Cut) -> None:
        self.swiglu = load.swiglu(f"{name}.gate_proj", f"{name}.up_proj", width, hidden, bias=False)
        self.down = load.linear({f"{name}.down_proj": hidden}, width)

    def __call__(self, x: T, add: T | None = None) -> T:
        return self.down(self.swiglu(x), add=add)


class SharedExpert(Generic[T]):
    def __init__(self, load: Loader[T], name: str, hidden: int, width: Cut) -> None:
        self.kernels = load.kernels
        self.mlp = Mlp(load, name, hidden, width)
        self.gate = load.linear({f"{name}_gate": 1}, hidden)

    def __call__(self, x: T, add: T | None = None) -> T:
        # The gate is one number a token, so it may come before the linear `down`.
        return self.mlp.down(self.kernels.sigmoid_gate(self.mlp.swiglu(x), self.gate(x)), add=add)


class Mixture(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T], name: str) -> None:
        hidden, shared = spec.hidden_size, load.share.shared
        self.router = load.linear({f"{name}.gate": spec.experts.count}, hidden)
        self.shared = SharedExpert(load, f"{name}.shared_expert", hidden, shared) if shared.size else None
        self.experts = load.experts(f"{name}.experts", spec.experts, hidden)

    def __call__(self, x: T, add: T | None = None) -> T:
        return self.experts(x, self.router(x), self.shared(x, add) if self.shared else add)


def feed_forward(spec: ModelSpec, load: Loader[T], name: str, is_routed: bool) -> Block[T]:
    if is_routed:
        return load.summed(Mixture(spec, load, name))
    return load.summed(Mlp(load, name, spec.hidden_size, load.share.mlp))


class Layer(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T], name: str, index: int) -> None:
        self.mixer_norm, self.mlp_norm = (
            load.rms_norm(f"{name}.{part}_layernorm", spec.hidden_size, spec.norm_eps, spec.norm_offset)
            for part in ("input", "post_attention")
        )
        recurrent_before = sum(layer < index for layer in spec.recurrent.layers)
        self.mixer = (
            DeltaNet(spec, load, f"{name}.linear_attn", recurrent_before)
            if index in spec.recurrent.layers
            else Attention(spec, load, f"{name}.self_attn", index - recurrent_before)
        )
        self.mlp = feed_forward(spec, load, f"{name}.mlp", index in spec.experts.layers)

    def __call__(self, x: T, step: Step[T]) -> T:
        x = self.mixer(self.mixer_norm(x), step, add=x)
        return self.mlp(self.mlp_norm(x), add=x)


class Qwen3(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T]) -> None:
        hidden = spec.hidden_size
        root = NESTED_ROOT if load.has(f"{NESTED_ROOT}.embed_tokens.weight") else TEXT_ROOT
        self.spec = spec
        self.rotated_heads = load.share.heads.size + load.share.kv_heads.size
        self.kernels = load.kernels
        self.angles = Angles(spec.rope, spec.rotary_dim)
        self.embed, self.head = load.vocabulary(f"{root}.embed_tokens", hidden, tied=spec.tie_embeddings)
        self.layers = [Layer(spec, load, f"{root}.layers.{index}", index) for index in range(spec.num_layers)]
        self.norm = load.rms_norm(f"{root}.norm", hidden, spec.norm_eps, spec.norm_offset)
        self.draft_head = Mtp(self, load) if spec.loads_mtp else None

    def stage(self, batch: Batch[T], pools: Pools[T]) -> Callable[[], T]:
        step = Step(
            self.rotation(batch), pools.kv.attention(batch.spans), pools.states.recurrence(batch.spans)
        )

        def forward() -> T:
            x = self.embed(batch.tokens)
            for layer in self.layers:
                x = layer(x, step)
            return self.norm(x)

        return forward

    def rotation(self, batch: Batch[T]) -> Callable[[T], T]:
        cos, sin = self.angles.at(batch.positions)
        return self.kernels.rope(cos, sin, self.rotated_heads, self.spec.head_dim)

    def logits(self, hidden: T) -> T:
        return self.head(hidden)


class Mtp(Generic[T]):
    """Qwen3.5's draft head: one more attention layer. Position 0 has no state before it, and so no entry."""

    def __init__(self, model: Qwen3[T], load: Loader[T]) -> None:
        spec, hidden, name = model.spec, model.spec.hidden_size, "mtp.layers.0"
        if not load.has("mtp.fc.weight"):
            raise StartupError(
                "The speculative method mtp needs the mtp.* head, and this checkpoint has no mtp.fc.weight; "
                "use the method ngram."
            )
        norms = (
            "mtp.pre_fc_norm_embedding",
            "mtp.pre_fc_norm_hidden",
            f"{name}.input_layernorm",
            f"{name}.post_attention_layernorm",
            "mtp.norm",
        )
        self.model = model
        self.token_norm, self.previous_norm, self.mixer_norm, self.mlp_norm, self.norm = (
            load.rms_norm(norm, hidden, spec.norm_eps, spec.norm_offset) for norm in norms
        )
        self.fc = load.linear({"mtp.fc": hidden}, 2 * hidden)
        self.attention = Attention(spec, load, f"{name}.self_attn", spec.attention_layers)
        self.mlp = feed_forward(spec, load, f"{name}.mlp", bool(spec.experts.layers))

    def remember(self, batch: Batch[T], previous: T, pools: Pools[T]) -> None:
        qkv = self.attention.heads(self.attention.qkv(self.mixer_norm(self._entries(batch, previous))))
        pools.kv.writer(batch.spans)(self.attention.index, self.model.rotation(batch)(qkv))

    def predict(self, batch: Batch[T], previous: T, pools: Pools[T]) -> T:
        step = Step(
            self.model.rotation(batch), pools.kv.attention(batch.spans, skip_first=True), _no_recurrence
        )
        x = self._entries(batch, previous)
        x = self.attention(self.mixer_norm(x), step, add=x)
        return self.norm(self.mlp(self.mlp_norm(x), add=x))

    def _entries(self, batch: Batch[T], previous: T) -> T:
        tokens = self.token_norm(self.model.embed(batch.tokens))
        return self.fc(self.model.kernels.join(tokens, self.previous_norm(previous)))


def _no_recurrence(layer: int, weights: DeltaWeights[T], x: T) -> T:
    raise InvariantError("the draft head has no recurrent layer")
