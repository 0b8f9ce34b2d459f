"""Finds the weight formats. Each is a module beside this file that defines `FORMAT`."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping, Sequence
from typing import Any

from ninelives.errors import StartupError
from ninelives.specs.model import ModelSpec
from ninelives.specs.quantisation import QuantSpec
from ninelives.specs.sharding import Cut
from ninelives.weights.checkpoint import Checkpoint
from ninelives.weights.format import CheckpointFormat, LoadTimeFormat, Projection
from ninelives.weights.quantised import Weight

# These are skipped, because activations are never quantised with static scales.
_INPUT_SCALES = ("input_scale", "input_zero_point", "input_global_scale", "activation_scale")


@functools.cache
def _formats() -> Mapping[str, object]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return {name: importlib.import_module(f"{__name__}.{name}").FORMAT for name in names}


def checkpoint_formats() -> dict[str, CheckpointFormat]:
    """Return the formats by their modules' names. Each is a `quant_method`, with underscores for hyphens."""
    return {name: one for name, one in _formats().items() if isinstance(one, CheckpointFormat)}


def format_of(quant: QuantSpec) -> CheckpointFormat:
    return checkpoint_formats()[quant.method]


def load_time_format(spec: ModelSpec) -> LoadTimeFormat | None:
    """The format that this model's plain weights are given as they load, if any."""
    return load_time_formats()[spec.load_as] if spec.load_as else None


def load_time_formats() -> dict[str, LoadTimeFormat]:
    return {one.flag: one for one in _formats().values() if isinstance(one, LoadTimeFormat)}


def read_quantisation(config: Mapping[str, Any] | None) -> QuantSpec | None:
    """Read `quantization_config`, or raise StartupError for a format that is not served."""
    if not config:
        return None
    method, served = config.get("quant_method"), checkpoint_formats()
    by_flag = {flag: one for one in served.values() for flag in one.flags}
    if (found := served.get(str(method).replace("-", "_")) or by_flag.get(str(method))) is None:
        *titles, last = ["bf16", *(one.title for one in served.values())]
        raise StartupError(
            f"The quantisation method {method} is not supported; use {', '.join(titles)} or {last} weights."
        )
    return found.read_config(config)


def has_weight(checkpoint: Checkpoint, module: str) -> bool:
    """Tell whether the checkpoint holds a module's weight, plain or in any format."""
    formats = checkpoint_formats().values()
    return checkpoint.has(f"{module}.weight") or any(one.is_stored_in(checkpoint, module) for one in formats)


def take_weight(
    checkpoint: Checkpoint, quant: QuantSpec | None, name: str, shape: tuple[int, int], *, has_bias: bool
) -> Weight:
    """Take a module's weight: in the declared format if it has that format's tensors, and else plain."""
    checkpoint.drop(*(f"{name}.{suffix}" for suffix in _INPUT_SCALES))
    if projection := _quantised(checkpoint, quant, name, shape, has_bias):
        return format_of(projection.quant).take(checkpoint, projection)
    return checkpoint.take(f"{name}.weight", *shape)


def take_stack(
    checkpoint: Checkpoint, quant: QuantSpec | None, name: str, count: int, shape: tuple[int, int]
) -> Sequence[Weight]:
    """Take one projection of all of gpt-oss's experts. Plain, it is [experts, in_features, out_features]."""
    if projection := _quantised(checkpoint, quant, name, shape, has_bias=False):
        return format_of(projection.quant).take_stack(checkpoint, projection, count)
    out_features, in_features = shape
    stack = checkpoint.take(name, count, in_features, out_features)
    return [matrix.transposed() for matrix in stack.matrices(in_features)]


def _quantised(
    checkpoint: Checkpoint, quant: QuantSpec | None, name: str, shape: tuple[int, int], has_bias: bool
) -> Projection | None:
    if quant and format_of(quant).is_stored_in(checkpoint, name):
        out_features, in_features = shape
        projection = _with_scheme(
            checkpoint, Projection(name, quant, out_features, Cut.all(in_features), has_bias)
        )
        if in_features % (factor := projection.quant.pack_factor):
            raise StartupError(
                f"{name} has {in_features} inputs, but {quant.name} needs a multiple of {factor}."
            )
        return projection
    if titles := [one.title for one in checkpoint_formats().values() if one.is_stored_in(checkpoint, name)]:
        raise StartupError(
            f"{name} is stored as {' or '.join(titles)}, but config.json has no such quantization_config."
        )
    return None


def _with_scheme(checkpoint: Checkpoint, projection: Projection) -> Projection:
    """Choose the scheme whose codes and scales are most like the module's. Its name only breaks a tie.

    A tool may have written the targets with other names than the tensors have.
    """
    quant = projection.quant
    options = [projection._replace(quant=scheme) for scheme in quant.schemes or (quant,)]
    if len(options) == 1:
        return options[0]
    declared = quant.declared_for(projection.name)

    def likeness_of(option: Projection) -> tuple[int, bool, int]:
        tensors = list(format_of(quant).forecast(option))
        likeness = sum(checkpoint.likeness(tensor) for tensor in tensors if tensor.role != "other")
        others = sum(1 if checkpoint.has(tensor.name) else -1 for tensor in tensors if tensor.role == "other")
        return likeness, option.quant is declared, others

    return max(options, key=likeness_of)


def check_flag(quant: QuantSpec | None, asked: str) -> None:
    """--quantization must name the checkpoint's format, or one that plain weights can be given."""
    if asked not in (format_of(quant).flags if quant else load_time_formats()):
        raise StartupError(
            f"--quantization is {asked}, but the checkpoint is {quant.name if quant else 'not quantised'}; "
            "drop the flag, or use another checkpoint."
        )
