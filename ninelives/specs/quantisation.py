"""How a checkpoint's projections are quantised, as its configuration declares it."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from ninelives.errors import StartupError

INPUTS_PER_WORD = 8  # of int4 weights


class QuantSpec(msgspec.Struct, frozen=True, kw_only=True):
    """The format alone is binding. Which modules are in it is for the tensors to say."""

    method: Literal["fp8", "gptq"]
    block_rows: int = 1  # outputs that share a scale
    group_size: int  # inputs that share a scale; -1 for all of them
    symmetric: bool = True
    zero_shift: int = 0  # added to the stored zero points of an asymmetric model
    act_order: bool = False
    spared: tuple[str, ...] = ()  # patterns of the modules that are declared unquantised

    def group_for(self, in_features: int) -> int:
        return in_features if self.group_size < 0 else min(self.group_size, in_features)


class _Declared(msgspec.Struct):
    fmt: str = "e4m3"
    activation_scheme: str = "dynamic"
    weight_block_size: tuple[int, int] | None = None
    bits: int = 4
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False
    checkpoint_format: str | None = None
    format: str | None = None
    modules_to_not_convert: list[str] | None = None
    dynamic: dict[str, Any] | None = None


def read_quantisation(config: Mapping[str, Any] | None) -> QuantSpec | None:
    """Read `quantization_config`, or raise StartupError for a format that is not served."""
    if not config:
        return None
    if (method := config.get("quant_method")) not in ("fp8", "gptq"):
        raise StartupError(
            f"The quantisation method {method} is not supported; use bf16, block FP8 or GPTQ-Int4 weights."
        )
    declared = msgspec.convert(config, _Declared)
    return _fp8(declared) if method == "fp8" else _gptq(declared)


def _fp8(declared: _Declared) -> QuantSpec:
    block = declared.weight_block_size
    if declared.fmt != "e4m3" or declared.activation_scheme != "dynamic" or block is None:
        raise StartupError("FP8 weights must be e4m3, with a weight_block_size and dynamic activations.")
    if min(block) < 1 or block[1] % 2:
        raise StartupError(f"The FP8 block {list(block)} is not supported; use an even, positive size.")
    return QuantSpec(method="fp8", block_rows=block[0], group_size=block[1], spared=_spared(declared))


def _gptq(declared: _Declared) -> QuantSpec:
    layout, group = declared.checkpoint_format or declared.format or "gptq", declared.group_size
    if declared.bits != 4:
        raise StartupError(f"GPTQ weights of {declared.bits} bits are not supported; use 4 bits.")
    if layout not in ("gptq", "gptq_v2"):
        raise StartupError(f"The GPTQ format {layout} is not supported; use gptq or gptq_v2.")
    if group != -1 and (group < 1 or group % INPUTS_PER_WORD):
        raise StartupError(f"The GPTQ group size {group} is not supported; use -1 or a multiple of 8.")
    return QuantSpec(
        method="gptq",
        group_size=group,
        symmetric=declared.sym,
        zero_shift=int(layout == "gptq"),
        act_order=declared.desc_act,
        spared=_spared(declared),
    )


def _spared(declared: _Declared) -> tuple[str, ...]:
    patterns = [key.removeprefix("-:") for key in declared.dynamic or () if key.startswith("-:")]
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise StartupError(f"config.json holds the invalid pattern {pattern!r}: {error}.") from None
    if names := declared.modules_to_not_convert:
        patterns.append(rf"(.*\.)?({'|'.join(map(re.escape, names))})(\.|$)")
    return tuple(patterns)
