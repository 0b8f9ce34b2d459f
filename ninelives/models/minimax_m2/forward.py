"""The MiniMax M2 decoder: q and k are each normed across all their heads, and every layer has experts."""

from typing import Generic

import numpy as np

from ninelives.kernels.batch import ForwardBatch
from ninelives.kernels.interface import T
from ninelives.kernels.projections import Routing
from ninelives.models.interface import KvLayer
from ninelives.models.llama.forward import Attention, Llama, Mixer
from ninelives.models.loader import Block, Loader
from ninelives.models.minimax_m2.layout import EXPERT_PARTS
from ninelives.models.rope import Rope
from ninelives.specs.model import ModelSpec
from ninelives.specs.sharding import Share


def _width(share: Share, head_dim: int) -> int:
    return (share.heads.size + 2 * share.kv_heads.size) * head_dim


class NormedAttention(Attention[T]):
    """The norms span every rank's heads, so the ranks first join their rows [q | k | v]."""

    def __init__(self, spec: ModelSpec, load: Loader[T], name: str, rope: Rope[T]) -> None:
        super().__init__(spec, load, name, rope)
        dim, kernels = spec.head_dim, load.kernels
        q_width, k_width = spec.num_heads * dim, spec.num_kv_heads * dim
        self.kernels = kernels
        self.q_norm = kernels.rms_norm(load.floats(f"{name}.q_norm.weight", q_width), spec.norm_eps)
        self.k_norm = kernels.rms_norm(load.floats(f"{name}.k_norm.weight", k_width), spec.norm_eps)
        self.gather = load.side_by_side(lambda share: _width(share, dim))

        self.q_columns = np.zeros(q_width, np.int64)
        self.k_columns = np.zeros(k_width, np.int64)
        first = 0
        for share in load.shares:
            q, k = share.heads.times(dim), share.kv_heads.times(dim)
            self.q_columns[q.start : q.stop] = first + np.arange(q.size)
            self.k_columns[k.start : k.stop] = first + q.size + np.arange(k.size)
            first += _width(share, dim)

        q, k = load.share.heads.times(dim), load.share.kv_heads.times(dim)
        v_columns = q_width + k_width + q.size + k.size + np.arange(k.size)
        self.own_columns = np.r_[q.start : q.stop, q_width + k.start : q_width + k.stop, v_columns]

    def __call__(self, x: T, batch: ForwardBatch, cache: KvLayer[T], add: T) -> T:
        columns, join = self.kernels.columns, self.kernels.join
        projected = self.qkv(x)
        gathered = self.gather(projected)
        q = self.q_norm(columns(gathered, self.q_columns))
        k = self.k_norm(columns(gathered, self.k_columns))
        qkv = columns(join(join(q, k), projected), self.own_columns)
        y = cache.attend(self.rope(qkv, batch), batch, self.options)
        return self.out(y, add=add)


class MoeBlock(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T], name: str) -> None:
        count = spec.experts.count
        routing = Routing.of(spec.experts, bias=load.floats(f"{name}.e_score_correction_bias", count))
        self.router = load.linear({f"{name}.gate": count}, spec.hidden_size)
        self.experts = load.experts(f"{name}.experts", routing, spec.activation, parts=EXPERT_PARTS)

    def __call__(self, x: T, add: T | None = None) -> T:
        return self.experts(x, self.router(x), add)


class MiniMaxM2(Llama[T]):
    def load_mixer(self, load: Loader[T], layer: str, index: int) -> Mixer[T]:
        return NormedAttention(self.spec, load, f"{layer}.self_attn", self.rope)

    def load_mlp(self, load: Loader[T], layer: str, index: int) -> Block[T]:
        return MoeBlock(self.spec, load, f"{layer}.block_sparse_moe")


MODEL = MiniMaxM2
