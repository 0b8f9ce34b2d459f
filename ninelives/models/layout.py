"""Lists a checkpoint's tensors from its spec alone. Each family extends this."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

from msgspec.structs import replace

from ninelives.specs.model import ModelSpec
from ninelives.specs.quantisation import QuantSpec
from ninelives.specs.sharding import Cut, Share
from ninelives.specs.tensors import EACH_EXPERT, STORED_BYTES, Tensor
from ninelives.specs.vision import is_in_tower
from ninelives.weights.format import Projection
from ninelives.weights.formats import format_of, load_time_format


class Layout(ABC):
    """One rank's slices of a model's tensors."""

    def __init__(self, spec: ModelSpec, share: Share) -> None:
        self.whole = spec
        self.spec = share.narrow(spec)
        self.share = share
        self._at_load = load_time_format(spec)

    @staticmethod
    def own_name(name: str) -> str:
        """Return this layout's name for a pooling model's tensor. A model with no head has no prefix."""
        return f"model.{name}" if name.startswith(("embed_tokens.", "layers.", "norm.")) else name

    @staticmethod
    def is_skipped(spec: ModelSpec, name: str) -> bool:
        return (
            (is_in_tower(name) and not spec.vision)
            or (name.startswith("mtp.") and not spec.loads_mtp)
            or name.endswith("rotary_emb.inv_freq")
            or (spec.tie_embeddings and name == "lm_head.weight")
        )

    @staticmethod
    def name_in_transformers(module: str) -> str:
        """A quantiser lists modules by these names, even if transformers then saves them under others."""
        return module

    @abstractmethod
    def model(self) -> Iterator[Tensor]:
        """Yield every tensor of the published checkpoint."""

    def pooling_head(self) -> Iterator[Tensor]:
        for dense in self.spec.pooling.head if self.spec.pooling else ():
            yield self.matrix(f"{dense.name}.weight", dense.out_features, dense.in_features)
            if dense.has_bias:
                yield self.vector(f"{dense.name}.bias", dense.out_features)

    def projection(
        self, name: str, out_features: int, in_features: int | Cut, bias: bool = False
    ) -> Iterator[Tensor]:
        """Yield a module's tensors in the model's quantised format, unless config.json excludes it."""
        inputs = Cut.all(in_features) if isinstance(in_features, int) else in_features
        if quant := self._quant_of(name):
            yield from format_of(quant).forecast(Projection(name, quant, out_features, inputs, bias))
        else:
            yield self.matrix(f"{name}.weight", out_features, inputs.size)
        if bias:
            yield self.vector(f"{name}.bias", out_features)

    def interleaved_experts(self, name: str) -> Iterator[Tensor]:
        """gpt-oss stacks its experts in one tensor of weights and one of biases for each projection."""
        count, hidden, width = self.share.experts.size, self.spec.hidden_size, self.share.expert
        for part, out_features, inputs in (
            (f"{name}.gate_up_proj", 2 * width.size, Cut.all(hidden)),
            (f"{name}.down_proj", hidden, width),
        ):
            if quant := self._quant_of(part):
                projection = Projection(part, quant, out_features, inputs, has_bias=False)
                yield from format_of(quant).forecast_stack(projection, count)
            else:
                plain = self.matrix(part, count, out_features, inputs.size)
                yield replace(plain, shape=(count, inputs.size, out_features))
            yield self.vector(f"{part}_bias", count, out_features)

    def matrix(self, name: str, *shape: int) -> Tensor:
        dtype, module = self.spec.stored_dtype, name.removesuffix(".weight")
        if at_load := self._at_load and self._at_load.for_module(self.spec, module, shape[-1]):
            held_bytes = at_load.held_bytes(math.prod(shape[:-1]), shape[-1])
            return Tensor(name, shape, dtype, "matrix", held_bytes, code_type=at_load.code_type)
        return Tensor(name, shape, dtype, "matrix", math.prod(shape) * STORED_BYTES[dtype])

    def vector(self, name: str, *shape: int) -> Tensor:
        return Tensor(name, shape, self.spec.stored_dtype, "vector", 4 * math.prod(shape))

    def norm(self, name: str, size: int) -> Tensor:
        return Tensor(f"{name}.weight", (size,), self.spec.stored_dtype, "norm", 4 * size)

    def biased(self, name: str, *shape: int) -> Iterator[Tensor]:
        """A tower's projection, or with one axis its layer norm.

        It is forecast unquantised, as nearly all are published, whether or not config.json excludes it.
        """
        weight = f"{name}.weight"
        yield self.matrix(weight, *shape) if len(shape) > 1 else self.gain(weight, *shape)
        yield self.vector(f"{name}.bias", shape[0])

    def gain(self, name: str, *shape: int) -> Tensor:
        return replace(self.vector(name, *shape), role="gain")

    def _quant_of(self, module: str) -> QuantSpec | None:
        quant, module = self.spec.quant, module.replace(EACH_EXPERT, "0")
        return quant.declared_for(module, self.name_in_transformers(module)) if quant else None
