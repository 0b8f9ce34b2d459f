"""NVIDIA's ModelOpt: FP8 and NVFP4, alone or mixed module by module."""

import fnmatch
import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from ninelives.errors import StartupError
from ninelives.specs.quantisation import PACK_FACTORS, CodeType, QuantSpec
from ninelives.specs.tensors import Tensor
from ninelives.weights.checkpoint import Checkpoint
from ninelives.weights.format import DUMMY_GLOBAL_SCALE, CheckpointFormat, Projection
from ninelives.weights.layouts import forecast_fp4, read_scalar, take_bytes, take_fp4
from ninelives.weights.quantised import Quantised

_MIXED = "MIXED_PRECISION"


class _Extras(msgspec.Struct):
    code_type: CodeType
    has_input_scale: bool
    is_by_channel: bool = False


_ALGORITHMS = {
    "FP8": _Extras("fp8", has_input_scale=True),
    "FP8_PER_CHANNEL_PER_TOKEN": _Extras("fp8", has_input_scale=False, is_by_channel=True),
    "NVFP4": _Extras("nvfp4", has_input_scale=True),
    "W4A16_NVFP4": _Extras("nvfp4", has_input_scale=False),
}


class _Layer(msgspec.Struct, frozen=True):
    quant_algo: str
    group_size: int | None = None


class _Config(msgspec.Struct):
    quant_algo: str | None
    group_size: int | None = None
    quantized_layers: dict[str, _Layer] | None = None
    ignore: list[str] | None = None  # as config.json calls them
    exclude_modules: list[str] | None = None  # and as hf_quant_config.json does


class ModelOpt(CheckpointFormat):
    title = "ModelOpt"
    flags = ("modelopt", "modelopt_fp4", "modelopt_mixed")

    def read_config(self, config: Mapping[str, Any]) -> QuantSpec | None:
        declared = msgspec.convert(config.get("quantization") or config, _Config)
        if declared.quant_algo is None:  # only the KV cache was calibrated
            return None
        globs = [*(declared.ignore or ()), *(declared.exclude_modules or ())]
        ignored = ("|".join(map(fnmatch.translate, globs)),) if globs else ()
        if declared.quant_algo.upper() != _MIXED:
            return QuantSpec.of_schemes([_scheme(_Layer(declared.quant_algo, declared.group_size))], ignored)
        if not declared.quantized_layers:
            raise StartupError(f"The ModelOpt algorithm {_MIXED} needs quantized_layers, and none are named.")
        modules: dict[_Layer, set[str]] = {}
        for name, layer in declared.quantized_layers.items():
            modules.setdefault(layer, set()).add(re.sub(r"(?<=\.experts\\\.)\d+", r"\\d+", re.escape(name)))
        # A name may be that of a layer's experts, and so stand for all the modules within it.
        schemes = [_scheme(layer, rf"({'|'.join(sorted(names))})(\.|$)") for layer, names in modules.items()]
        return QuantSpec.of_schemes(schemes, ignored)

    def forecast(self, projection: Projection) -> Iterator[Tensor]:
        extras = projection.quant.read_extras(_Extras)
        if extras.code_type == "nvfp4":
            yield from forecast_fp4(projection, "nvfp4", "weight")
            yield projection.other("weight_scale_2", (), "float32")
        else:
            scales = (projection.out_features,) if extras.is_by_channel else ()
            yield projection.codes("weight", projection.shape, "float8_e4m3fn", "fp8")
            yield projection.scales("weight_scale", scales, "float32", "fp8")
        if extras.has_input_scale:
            yield projection.other("input_scale", (), "float32")

    def is_stored_in(self, checkpoint: Checkpoint, module: str) -> bool:
        return checkpoint.has(f"{module}.weight_scale")

    def take(self, checkpoint: Checkpoint, projection: Projection) -> Quantised:
        name = projection.name
        if projection.quant.read_extras(_Extras).code_type == "nvfp4":
            global_scale = read_scalar(checkpoint, f"{name}.weight_scale_2")
            return take_fp4(checkpoint, projection, "nvfp4", "weight", global_scale)
        codes = checkpoint.take(f"{name}.weight", *projection.shape, dtypes=["float8_e4m3fn"])
        return take_bytes(checkpoint, projection, codes, "weight_scale")

    def dummy_values(
        self, quant: QuantSpec, tensor: Tensor, generator: np.random.Generator, count: int
    ) -> NDArray[Any]:
        return np.full(count, DUMMY_GLOBAL_SCALE, np.float32)


def _scheme(layer: _Layer, target: str = "") -> QuantSpec:
    if (extras := _ALGORITHMS.get(layer.quant_algo.upper())) is None:
        raise StartupError(
            f"The ModelOpt algorithm {layer.quant_algo} is not supported; use {', '.join(_ALGORITHMS)}, "
            "or a mixture of them."
        )
    pack_factor, is_fp4 = PACK_FACTORS[extras.code_type], extras.code_type == "nvfp4"
    if is_fp4 and layer.group_size not in (None, pack_factor):
        raise StartupError(f"NVFP4 in groups of {layer.group_size} is not supported; use {pack_factor}.")
    return QuantSpec(
        method="modelopt",
        pack_factor=pack_factor,
        group_size=pack_factor if is_fp4 else -1,
        targets=(target,),
        extras=msgspec.json.encode(extras).decode(),
    )


FORMAT = ModelOpt()
