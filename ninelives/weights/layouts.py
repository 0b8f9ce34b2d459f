"""The layouts that several formats share: a byte for each weight, or two FP4 codes in a byte."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ninelives.errors import StartupError
from ninelives.specs.quantisation import CodeType
from ninelives.specs.tensors import StoredDtype, Tensor
from ninelives.weights.checkpoint import Checkpoint
from ninelives.weights.format import Projection
from ninelives.weights.quantised import BYTE_SCALES, INT4_PER_WORD, Quantised
from ninelives.weights.stored import Stored

# All these bits are set in a value that is not finite. A byte that is a scale is a power of two, or NaN.
_NOT_FINITE: dict[StoredDtype, int] = {"bfloat16": 0x7F80, "float8_e4m3fn": 0x7F, "uint8": 0xFF}


def take_bytes(checkpoint: Checkpoint, projection: Projection, codes: Stored, suffix: str) -> Quantised:
    """Give fp8 or int8 codes their scales: by tensor, channel, group or block."""
    name, quant = f"{projection.name}.{suffix}", projection.quant
    if quant.group_size < 0:
        scales = _scales_by_output(checkpoint, name, projection.out_features)
    else:
        scales = finite(name, checkpoint.take(name, *projection.blocks)).transposed()
    return Quantised(
        name=projection.name,
        code_type="int8" if codes.dtype == "int8" else "fp8",
        codes=codes,
        scales=scales,
        group_size=projection.group_size,
        block_rows=quant.block_rows,
        has_fp8_inputs=quant.has_fp8_inputs,
    )


def forecast_fp4(projection: Projection, code_type: CodeType, suffix: str) -> Iterator[Tensor]:
    yield projection.codes(suffix, (projection.out_features, projection.in_features // 2), "uint8", code_type)
    yield projection.scales("weight_scale", projection.blocks, BYTE_SCALES[code_type], code_type)


def take_fp4(
    checkpoint: Checkpoint,
    projection: Projection,
    code_type: CodeType,
    suffix: str,
    global_scale: float = 1.0,
) -> Quantised:
    """A byte's low nibble is the even input, so four bytes are one of the kernels' words."""
    name = projection.name
    rows, columns = projection.shape
    octets = checkpoint.take(f"{name}.{suffix}", rows, columns // 2, dtypes=["uint8"])
    scales = checkpoint.take(f"{name}.weight_scale", *projection.blocks, dtypes=[BYTE_SCALES[code_type]])
    return Quantised(
        name=name,
        code_type=code_type,
        codes=octets.seen_as((rows, columns // INT4_PER_WORD), "int32").transposed(),
        scales=finite(f"{name}.weight_scale", scales).transposed(),
        group_size=projection.group_size,
        global_scale=global_scale,
    )


def read_scalar(checkpoint: Checkpoint, name: str) -> float:
    """Take and read the one scale of a whole matrix."""
    stored = checkpoint.take_flat(name)
    if stored.shape != (1,):
        raise StartupError(f"The tensor {name} has {stored.shape[0]} values, but config.json implies one.")
    return float(read_positive(name, stored)[0])


def read_positive(name: str, scales: Stored) -> NDArray[np.float32]:
    values = scales.widened()
    if len(wrong := values[~(np.isfinite(values) & (values > 0))]):
        raise StartupError(
            f"The tensor {name} holds {wrong[0]}, but a scale must be finite and above 0; download it again."
        )
    return values


def finite(name: str, scales: Stored) -> Stored:
    """Return a matrix of scales that are checked as they are read."""

    def read(rows: range, columns: range) -> NDArray[Any]:
        values, bits = scales.part(rows, columns).view(), _NOT_FINITE.get(scales.dtype)
        if ((values & bits) == bits if bits else ~np.isfinite(values)).any():
            raise StartupError(f"The tensor {name} holds a scale that is not finite; download it again.")
        return values

    return scales.computed(scales.shape, scales.dtype, read)


def _scales_by_output(checkpoint: Checkpoint, name: str, out_features: int) -> Stored:
    """A matrix's one scale is repeated for each output. So stacked projections keep their own."""
    stored = checkpoint.take_flat(name)
    if stored.shape[0] not in (1, out_features):
        raise StartupError(
            f"The tensor {name} has {stored.shape[0]} values, "
            f"but config.json implies one, or one for each of {out_features} outputs."
        )
    row = finite(name, stored.seen_as((1, *stored.shape), stored.dtype))
    if row.shape[1] == out_features:
        return row
    return row.computed((1, out_features), row.dtype, lambda _, outputs: row.view().repeat(len(outputs), 1))
