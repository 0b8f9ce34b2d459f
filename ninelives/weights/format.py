"""What a module in `formats/` defines, and the helpers that it may use."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ninelives.errors import StartupError
from ninelives.specs.model import ModelSpec
from ninelives.specs.quantisation import CODE_BITS, SCALE_BYTES, CodeType, QuantSpec
from ninelives.specs.sharding import Cut
from ninelives.specs.tensors import StoredDtype, Tensor
from ninelives.weights.checkpoint import Checkpoint
from ninelives.weights.quantised import Quantised, Weight
from ninelives.weights.stored import CARRIERS, Stored


class Projection(NamedTuple):
    """A quantised module: a rank's slice of it in a forecast, and all of it when it is taken."""

    name: str
    quant: QuantSpec
    out_features: int
    inputs: Cut
    has_bias: bool  # in the model; its caller forecasts and takes that tensor

    @property
    def in_features(self) -> int:
        return self.inputs.size

    @property
    def group_size(self) -> int:
        return self.quant.group_for(self.inputs.whole)

    @property
    def num_groups(self) -> int:
        if self.quant.act_order:
            return -(-self.inputs.whole // self.group_size)
        return -(-self.in_features // self.inputs.block(self.group_size))

    def codes(self, suffix: str, shape: tuple[int, ...], dtype: StoredDtype, code_type: CodeType) -> Tensor:
        held_bytes = self.out_features * self.in_features * CODE_BITS[code_type] // 8
        return Tensor(f"{self.name}.{suffix}", shape, dtype, "codes", held_bytes, code_type=code_type)

    def scales(self, suffix: str, shape: tuple[int, ...], dtype: StoredDtype, code_type: CodeType) -> Tensor:
        name, held_bytes = (
            f"{self.name}.{suffix}",
            SCALE_BYTES[code_type] * self.out_features * self.num_groups,
        )
        return Tensor(name, shape, dtype, "scales", held_bytes, inputs=self.inputs, code_type=code_type)

    def other(self, suffix: str, shape: tuple[int, ...], dtype: StoredDtype, held_bytes: int = 0) -> Tensor:
        return Tensor(f"{self.name}.{suffix}", shape, dtype, "other", held_bytes)


class CheckpointFormat(ABC):
    """A way in which checkpoints store quantised weights."""

    title: str  # in messages
    flags: tuple[str, ...] = ()  # the values of --quantization that agree with it

    @abstractmethod
    def read_config(self, config: Mapping[str, Any]) -> QuantSpec:
        """Read `quantization_config`. Raises StartupError for a variant that is not served."""

    @abstractmethod
    def forecast(self, projection: Projection) -> Iterator[Tensor]:
        """Yield the module's tensors, for `ninelives plan`, dummy weights and the self-check."""

    @abstractmethod
    def is_stored_in(self, checkpoint: Checkpoint, module: str) -> bool:
        """Tell by its tensors whether a module is in this format."""

    @abstractmethod
    def take(self, checkpoint: Checkpoint, projection: Projection) -> Quantised:
        """Take the module's tensors, and leave the large ones unread: each rank reads only its slice.

        `Stored.transposed` and `Stored.computed` give a tensor another layout as it is read.
        """

    def forecast_stack(self, projection: Projection, count: int) -> Iterator[Tensor]:
        """Like `forecast`, for one projection of `count` experts that share their tensors."""
        raise StartupError(f"{projection.name} stacks experts, which are not supported in {self.title}.")

    def take_stack(self, checkpoint: Checkpoint, projection: Projection, count: int) -> list[Quantised]:
        """Like `take`, with a weight for each expert."""
        raise StartupError(f"{projection.name} stacks experts, which are not supported in {self.title}.")

    def dummy_values(
        self, quant: QuantSpec, tensor: Tensor, generator: np.random.Generator, count: int
    ) -> NDArray[Any]:
        """Make up `count` values of a tensor that `Projection.other` forecast."""
        return np.zeros(count, CARRIERS[tensor.dtype])


class LoadTimeFormat(ABC):
    """A way to quantise plain weights as they load."""

    flags: tuple[str, ...]  # the values of --quantization that ask for it
    bits: int

    @abstractmethod
    def is_chosen(self, spec: ModelSpec) -> bool: ...

    @abstractmethod
    def applies_to(self, module: str) -> bool: ...

    @abstractmethod
    def held_bytes(self, out_features: int, in_features: int) -> int: ...

    @abstractmethod
    def quantise(self, weight: Stored) -> Weight:
        """`weight` is one rank's slice."""


def patterns_for(modules: Sequence[str] | None) -> tuple[str, ...]:
    """Return `QuantSpec.ignored` for a list of names, each of which may be any dotted part of a module's."""
    return (rf"(.*\.)?({'|'.join(map(re.escape, modules))})(\.|$)",) if modules else ()
