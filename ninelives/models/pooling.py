"""Makes a pooling model of a family's: the pooling, and the head that follows it."""

from typing import Any, Generic, cast

import numpy as np

from ninelives.kernels.batch import ForwardBatch
from ninelives.kernels.interface import Floats, T
from ninelives.models.interface import Encoder, EncoderBatch, LayerCaches, Model
from ninelives.models.loader import Loader
from ninelives.models.registry import model_class
from ninelives.specs.model import ModelSpec
from ninelives.specs.pooling import PoolingSpec


def build_model(spec: ModelSpec, load: Loader[T]) -> Model[T]:
    """What an encoder gets is no `Model`, and only its own runner may run it."""
    model = model_class(spec.family)(spec, load)
    if spec.pooling:
        model = (PooledEncoder if spec.is_encoder else PooledDecoder)(model, spec.pooling, load)
    return cast(Model[T], model)


class Head(Generic[T]):
    def __init__(self, pooling: PoolingSpec, load: Loader[T]) -> None:
        self.kernels = load.kernels
        self.layers = [
            (load.linear({one.name: one.out_features}, one.in_features, bias=one.has_bias), one.has_tanh)
            for one in pooling.head
        ]

    def __call__(self, x: T) -> T:
        for linear, has_tanh in self.layers:
            x = self.kernels.soft_cap(linear(x), 1.0) if has_tanh else linear(x)
        return x


class PooledEncoder(Generic[T]):
    tower = draft_head = None

    def __init__(self, encoder: Encoder[T], pooling: PoolingSpec, load: Loader[T]) -> None:
        self.kernels, self.encoder, self.method = load.kernels, encoder, pooling.method
        self.head = Head(pooling, load)

    def pool(self, batch: EncoderBatch[T]) -> T:
        """Return a row for each input."""
        if self.method == "mean":
            x = self.kernels.mean_rows(self.encoder.encode(batch, None), batch.lengths.tolist())
        else:
            rows = batch.starts if self.method == "cls" else batch.starts + batch.lengths - 1
            x = self.encoder.encode(batch, rows)
        return self.head(x)


class PooledDecoder(Generic[T]):
    """Only its last token has seen a whole input, so the input may be cut and cached as any prompt is."""

    tower = draft_head = None

    def __init__(self, decoder: Model[T], pooling: PoolingSpec, load: Loader[T]) -> None:
        self.kernels, self.decoder = load.kernels, decoder
        self.head = Head(pooling, load)
        # The self-check runs while the tokenizer loads, and any tokens will do for it.
        self.labels: Any = np.array([one if isinstance(one, int) else 0 for one in pooling.label_tokens])

    def extend_to(self, length: int) -> None:
        self.decoder.extend_to(length)

    def forward(self, batch: ForwardBatch, caches: LayerCaches) -> T:
        return self.decoder.forward(batch, caches)

    def logits(self, hidden: T) -> T:
        return self.decoder.logits(hidden)

    def pool(self, last: T) -> Floats:
        """Return a row for each of these final hidden states. It waits for the device."""
        kernels = self.kernels
        if not len(self.labels):
            return kernels.download(self.head(last))
        logits = kernels.download(kernels.columns(self.logits(last), self.labels))
        return np.diff(logits) if len(self.labels) > 1 else logits
