"""The BERT encoder. Its inputs lie end to end, with no padding."""

from collections.abc import Callable
from typing import Generic

import numpy as np

from ninelives.kernels.batch import Ints
from ninelives.kernels.encoders import EncoderKv
from ninelives.kernels.interface import T
from ninelives.models.bert.layout import Extras
from ninelives.models.interface import EncoderBatch
from ninelives.models.loader import Loader
from ninelives.specs.model import ModelSpec


def _layer_norm(spec: ModelSpec, load: Loader[T], module: str) -> Callable[[T], T]:
    return load.layer_norm(f"{module}.LayerNorm", spec.hidden_size, spec.norm_eps)


class Embeddings(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T], extras: Extras) -> None:
        hidden = spec.hidden_size
        self.kernels, self.extras = load.kernels, extras
        self.words = load.table("embeddings.word_embeddings", spec.vocab_size, hidden)
        self.positions = load.table("embeddings.position_embeddings", extras.positions, hidden)
        types = load.floats("embeddings.token_type_embeddings.weight", extras.token_types, hidden)
        self.types = self.kernels.upload(types)
        self.norm = _layer_norm(spec, load, "embeddings")

    def __call__(self, batch: EncoderBatch[T]) -> T:
        kernels = self.kernels
        firsts = np.repeat(batch.starts, batch.lengths)
        offsets = np.arange(len(firsts), dtype=np.int32) - firsts
        pair_starts = np.repeat(batch.pair_starts, batch.lengths)
        is_second = (pair_starts > 0) & (offsets >= pair_starts) & (self.extras.token_types > 1)
        positions = offsets if self.extras.pad_token is None else self._past_padding(batch.tokens, firsts)
        x = self.words(kernels.ids(kernels.send(batch.tokens)))
        x = kernels.scale(x, 1.0, add=kernels.take(self.types, kernels.send(is_second.astype(np.int32))))
        x = kernels.scale(x, 1.0, add=self.positions(kernels.ids(kernels.send(positions))))
        return self.norm(x)

    def _past_padding(self, tokens: Ints, firsts: Ints) -> Ints:
        """Count RoBERTa's positions. A text may hold the pad token, which they skip."""
        counts = tokens != self.extras.pad_token
        totals = np.cumsum(counts)
        within = totals - (totals - counts)[firsts]
        return np.asarray(within * counts + self.extras.pad_token, np.int32)


class Layer(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T], name: str, extras: Extras) -> None:
        hidden, width = spec.hidden_size, spec.mlp_width
        self.kernels, self.scale, self.is_gelu_exact = load.kernels, spec.head_dim**-0.5, extras.is_gelu_exact
        parts = {f"{name}.attention.self.{part}": hidden for part in ("query", "key", "value")}
        self.qkv = load.linear(parts, hidden, bias=True)
        self.out = load.linear({f"{name}.attention.output.dense": hidden}, hidden, bias=True)
        self.attention_norm = _layer_norm(spec, load, f"{name}.attention.output")
        self.up = load.linear({f"{name}.intermediate.dense": width}, hidden, bias=True)
        self.down = load.linear({f"{name}.output.dense": hidden}, width, bias=True)
        self.mlp_norm = _layer_norm(spec, load, f"{name}.output")

    def __call__(self, x: T, kv: EncoderKv[T], rows: Ints | None = None) -> T:
        """If `rows` are given, only those tokens are computed past attention."""
        kernels, qkv = self.kernels, self.qkv(x)
        kv.store(0, qkv)
        y = kv.attend(0, qkv, self.scale)
        if rows is not None:
            chosen = kernels.send(rows)
            x, y = kernels.take(x, chosen), kernels.take(y, chosen)
        x = self.attention_norm(self.out(y, add=x))
        y = kernels.gelu(self.up(x), is_exact=self.is_gelu_exact)
        return self.mlp_norm(self.down(y, add=x))


class Bert(Generic[T]):
    def __init__(self, spec: ModelSpec, load: Loader[T]) -> None:
        extras = spec.read_extras(Extras)
        self.embeddings = Embeddings(spec, load, extras)
        self.layers = [Layer(spec, load, f"encoder.layer.{at}", extras) for at in range(spec.num_layers)]

    def encode(self, batch: EncoderBatch[T], rows: Ints | None) -> T:
        x = self.embeddings(batch)
        for layer in self.layers[:-1]:
            x = layer(x, batch.kv)
        return self.layers[-1](x, batch.kv, rows)


MODEL = Bert
