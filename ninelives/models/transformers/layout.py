"""The tensors of a model that transformers runs, under the names that `checkpoint` gives them."""

import functools
from collections.abc import Iterator

from msgspec.structs import replace

from ninelives.models.layout import Layout
from ninelives.models.transformers.structure import Experts, Plain, Structure, shape_in
from ninelives.specs.model import ModelSpec
from ninelives.specs.tensors import EACH_EXPERT, Tensor


class TransformersLayout(Layout):
    @staticmethod
    def is_skipped(spec: ModelSpec, name: str) -> bool:
        return name in _unused_names(spec)

    def model(self) -> Iterator[Tensor]:
        structure = Structure.of(self.spec)
        for matrix in structure.matrices:
            shape = shape_in(self.spec, matrix)
            if matrix.is_table:
                yield self.matrix(f"{matrix.name}.weight", *shape)
            else:
                yield from self.projection(matrix.name, *shape, bool(matrix.bias))
        for experts in structure.experts:
            yield from self._experts(experts)
        yield from map(self._plain, (*structure.plain, *structure.unused))

    def _experts(self, experts: Experts) -> Iterator[Tensor]:
        if experts.activation:  # the loader then goes by the spec
            shape = self.spec.experts
            experts = replace(experts, count=shape.count, hidden=self.spec.hidden_size, width=shape.width)
        for part, sizes in experts.parts.items():
            tensors = self.projection(f"{experts.name}.{EACH_EXPERT}.{part}", *sizes)
            yield from (replace(tensor, copies=experts.count) for tensor in tensors)

    def _plain(self, plain: Plain) -> Tensor:
        """The role says only what dummy values it gets."""
        name = plain.parameters[0]
        tensor = self.vector(name, *(plain.shape or (1,)))
        if name.endswith("bias"):
            return tensor
        return replace(tensor, role="matrix" if len(plain.shape) > 1 else "gain")


@functools.lru_cache(maxsize=4)
def _unused_names(spec: ModelSpec) -> frozenset[str]:
    return frozenset(plain.parameters[0] for plain in Structure.of(spec).unused)
