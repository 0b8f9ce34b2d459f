"""What a module in `formats/` defines, and the helpers that it may use."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ninelives.errors import StartupError
from ninelives.specs.model import ModelSpec
from ninelives.specs.quantisation import CODE_BITS, PACK_FACTORS, SCALE_BYTES, CodeType, QuantSpec
from ninelives.specs.rounding import cdiv
from ninelives.specs.sharding import Cut
from ninelives.specs.tensors import StoredDtype, Tensor
from ninelives.specs.vision import is_in_tower
from ninelives.weights.checkpoint import Checkpoint
from ninelives.weights.quantised import Quantised, Weight
from ninelives.weights.stored import CARRIERS, Stored

DUMMY_GLOBAL_SCALE = 2**-8  # of NVFP4; it brings dummy scales into the range of e4m3
_ROUTERS_AND_GATES = (
    ".mlp.gate", ".mlp.router", ".router.proj", ".block_sparse_moe.gate", ".shared_expert_gate", ".in_proj_a",
    ".in_proj_b",
)  # fmt: skip
TABLES_AND_HEADS = re.compile(r"(lm_head|embed\w*|\bw[tp]e)$")


class Projection(NamedTuple):
    """A quantised module. `forecast` is given one rank's slice of it, and `take` all of it."""

    name: str
    quant: QuantSpec
    out_features: int
    inputs: Cut
    has_bias: bool  # the model has one, which the caller forecasts and takes

    @property
    def in_features(self) -> int:
        return self.inputs.size

    @property
    def shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    @property
    def blocks(self) -> tuple[int, int]:
        """The shape of scales that are stored by output."""
        return cdiv(self.out_features, self.quant.block_rows), self.num_groups

    @property
    def group_size(self) -> int:
        return self.quant.group_for(self.inputs.whole)

    @property
    def num_groups(self) -> int:
        if self.quant.act_order:
            return cdiv(self.inputs.whole, self.group_size)
        return cdiv(self.in_features, self.inputs.block(self.group_size))

    def codes(self, suffix: str, shape: tuple[int, ...], dtype: StoredDtype, code_type: CodeType) -> Tensor:
        held_bytes = self.out_features * self.in_features * CODE_BITS[code_type] // 8
        return self._tensor(suffix, shape, dtype, "codes", held_bytes, code_type=code_type)

    def scales(self, suffix: str, shape: tuple[int, ...], dtype: StoredDtype, code_type: CodeType) -> Tensor:
        held_bytes = SCALE_BYTES[code_type] * self.out_features * self.num_groups
        return self._tensor(
            suffix, shape, dtype, "scales", held_bytes, inputs=self.inputs, code_type=code_type
        )

    def other(self, suffix: str, shape: tuple[int, ...], dtype: StoredDtype, held_bytes: int = 0) -> Tensor:
        return self._tensor(suffix, shape, dtype, "other", held_bytes)

    def _tensor(self, suffix: str, *fields: Any, **optional: Any) -> Tensor:
        return replace(Tensor(f"{self.name}.{suffix}", *fields, **optional), quant=self.quant)


class CheckpointFormat(ABC):
    """A way in which checkpoints store quantised weights."""

    title: str  # in messages
    flags: tuple[str, ...] = ()  # the values of --quantization that agree with it

    @abstractmethod
    def read_config(self, config: Mapping[str, Any]) -> QuantSpec | None:
        """Read `quantization_config`, which may leave all weights plain.

        Raises StartupError for a variant that is not served.
        """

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

    flag: str  # the value of --quantization that asks for it
    bits: int  # that a weight takes, rounded up
    code_type: CodeType | None = None  # set if `quantise` returns a `Quantised`

    def for_module(
        self, spec: ModelSpec, module: str, in_features: int, *, is_table: bool = False
    ) -> "LoadTimeFormat | None":
        """Return the format that a module gets under this flag, or None if it stays as it is stored.

        Routers, gates and towers stay as they are: they are small, and a slight error in them changes much.
        `in_features` are one rank's. The loader says which modules are embedding tables, but a forecast
        can tell those only by their names.
        """
        return None if module.endswith(_ROUTERS_AND_GATES) or is_in_tower(module) else self

    @abstractmethod
    def held_bytes(self, out_features: int, in_features: int) -> int: ...

    @abstractmethod
    def quantise(self, module: str, whole: Stored, outputs: Cut, inputs: Cut) -> Weight:
        """Return one rank's slice, unread."""


def dummy_g_idx(quant: QuantSpec, in_features: int) -> NDArray[np.int32]:
    """Act-order follows from a module's inputs, so modules that share those get the same one."""
    groups = np.arange(in_features, dtype=np.int32) // quant.group_for(in_features)
    return np.random.default_rng(in_features).permutation(groups) if quant.act_order else groups


def check_block(block: tuple[int, int]) -> tuple[int, int]:
    if min(block) < 1 or block[1] % PACK_FACTORS["fp8"]:
        raise StartupError(f"The FP8 block {list(block)} is not supported; use an even, positive size.")
    return block


def check_int4_group(title: str, size: int) -> int:
    if size != -1 and (size < 1 or size % PACK_FACTORS["int4"]):
        raise StartupError(f"The {title} group size {size} is not supported; use -1 or a multiple of 8.")
    return size


def check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise StartupError(f"config.json holds the invalid pattern {pattern!r}: {error}.") from None
    return pattern


def patterns_for(modules: Sequence[str] | None) -> tuple[str, ...]:
    """Return `QuantSpec.ignored` for a list of names, each of which may be any dotted part of a module's."""
    return (rf"(.*\.)?({'|'.join(map(re.escape, modules))})(\.|$)",) if modules else ()
