"""The tensors of an encoder, by the names that they have in a checkpoint with no head."""

import re
from collections.abc import Iterator

import msgspec

from ninelives.models.layout import Layout
from ninelives.specs.model import ModelSpec, Size
from ninelives.specs.tensors import Tensor

_OLD_NAMES = {"gamma": "weight", "beta": "bias"}
_HEADS = ("pooler.", "classifier.", "cls.", "lm_head.")


class Extras(msgspec.Struct, frozen=True, kw_only=True):
    positions: Size  # the rows of their table
    token_types: Size
    pad_token: int | None  # RoBERTa's positions count on from it, and pass over it
    is_gelu_exact: bool


class BertLayout(Layout):
    @staticmethod
    def own_name(name: str) -> str:
        name = re.sub(r"(?<=LayerNorm\.)(gamma|beta)$", lambda old: _OLD_NAMES[old[0]], name)
        return name.removeprefix("bert.").removeprefix("roberta.")

    @staticmethod
    def is_skipped(spec: ModelSpec, name: str) -> bool:
        used = tuple(f"{dense.name}." for dense in spec.pooling.head) if spec.pooling else ()
        is_buffer = name in ("embeddings.position_ids", "embeddings.token_type_ids")
        return is_buffer or (name.startswith(_HEADS) and not name.startswith(used))

    def model(self) -> Iterator[Tensor]:
        spec, extras = self.spec, self.spec.read_extras(Extras)
        hidden = spec.hidden_size
        yield self.matrix("embeddings.word_embeddings.weight", spec.vocab_size, hidden)
        yield self.matrix("embeddings.position_embeddings.weight", extras.positions, hidden)
        yield self.vector("embeddings.token_type_embeddings.weight", extras.token_types, hidden)
        yield from self._layer_norm("embeddings")
        for index in range(spec.num_layers):
            name = f"encoder.layer.{index}"
            for part in ("self.query", "self.key", "self.value", "output.dense"):
                yield from self.projection(f"{name}.attention.{part}", hidden, hidden, bias=True)
            yield from self._layer_norm(f"{name}.attention.output")
            yield from self.projection(f"{name}.intermediate.dense", spec.mlp_width, hidden, bias=True)
            yield from self.projection(f"{name}.output.dense", hidden, spec.mlp_width, bias=True)
            yield from self._layer_norm(f"{name}.output")

    def _layer_norm(self, module: str) -> Iterator[Tensor]:
        yield self.norm(f"{module}.LayerNorm", self.spec.hidden_size)
        yield self.vector(f"{module}.LayerNorm.bias", self.spec.hidden_size)
