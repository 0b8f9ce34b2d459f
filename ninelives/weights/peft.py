"""Reads the folder of a PEFT adapter into memory, so that nothing which happens to it later matters.

Values are read and never mapped, since a mapped file that is cut short would kill the host.
"""

import hashlib
import math
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from ninelives.errors import StartupError
from ninelives.messages.adapters import Adapter, Factors
from ninelives.specs.lora import EMBEDDING, HEAD, LoraSpec, without_root
from ninelives.specs.model import Dtype
from ninelives.weights.checkpoint import Found, read_header
from ninelives.weights.digest import Stamp, stamp_of
from ninelives.weights.peft_config import CONFIG_FILE, PeftConfig
from ninelives.weights.stored import CARRIERS, FLOAT_DTYPES, narrow

WEIGHTS_FILE = "adapter_model.safetensors"
FILES = (CONFIG_FILE, WEIGHTS_FILE)

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_TOWER = re.compile(r"vis(ual|ion)|audio|connector|projector")
_COMPARED_VALUES = 1 << 20  # at a time
_LIMITS = {"float16": 65504.0, "bfloat16": 3.38e38, "float32": 3.4e38}

Shapes = Mapping[str, tuple[int, int]]
"""The outputs and inputs of each module that may be adapted, by its name within the decoder."""


def read_adapter(
    folder: Path, modules: Shapes, lora: LoraSpec, base: Callable[[], Mapping[str, Found]]
) -> Adapter:
    """`base` gives the model's own tensors. Raises StartupError, with a clause that says why."""
    path = folder / WEIGHTS_FILE
    try:
        before, config = _stamps(folder), PeftConfig(folder)
        if not path.is_file():
            raise StartupError(
                f"it has no {WEIGHTS_FILE}; adapter_model.bin is a pickle and is never read, so save the "
                "adapter with safe_serialization=True."
            )
        pairs = _pairs(read_header(path), modules, lora, base)
        factors = tuple(_factors(*pairs[name], config, modules, lora) for name in modules if name in pairs)
        if _stamps(folder) != before:
            raise StartupError("its files changed while they were read; load it again.")
    except OSError as error:
        raise StartupError(f"its files cannot be read: {error.strerror or error}.") from None
    if not factors:
        raise StartupError(f"its {WEIGHTS_FILE} holds no factors.")
    if config.ties_weights and not pairs.keys().isdisjoint((EMBEDDING, HEAD)):
        raise StartupError("it sets ensure_weight_tying for the embedding and the head, which is not served.")
    digest = hashlib.sha256()
    for one in factors:
        digest.update(msgspec.msgpack.encode(one))
    return Adapter(digest.hexdigest(), factors)


def _stamps(folder: Path) -> list[Stamp]:
    return [stamp_of(path) for name in FILES if (path := folder / name).exists()]


def _pairs(
    tensors: Mapping[str, Found], modules: Shapes, lora: LoraSpec, base: Callable[[], Mapping[str, Found]]
) -> dict[str, tuple[str, dict[str, tuple[str, Found]]]]:
    """Map each module of the decoder to its name in the adapter, and to its tensors A and B."""
    pairs: dict[str, tuple[str, dict[str, tuple[str, Found]]]] = {}
    for name, found in tensors.items():
        own = name.removeprefix(_PREFIX)
        if factor := _FACTOR.fullmatch(own):
            module, letter = without_root(factor[1]), factor[2] or factor[3]
            if module not in modules or (module == EMBEDDING) != bool(factor[3]):
                raise StartupError(_unmatched(name, module, lora))
            if pairs.setdefault(module, (factor[1], {}))[1].setdefault(letter, (name, found))[0] != name:
                raise StartupError(f"it holds {name:.200} twice, under different roots.")
        elif (module := re.sub(r"(\.base_layer)?\.weight$", "", without_root(own))) in (EMBEDDING, HEAD):
            _check_copy(name, found, module, base())
        else:
            raise StartupError(f"it holds the tensor {name:.200}, which is not one of LoRA's two factors.")
    return pairs


def _unmatched(name: str, module: str, lora: LoraSpec) -> str:
    if _TOWER.search(module):
        reason = "a tower takes no adapter, so train it with the tower in exclude_modules"
    elif ".experts" in module:
        reason = "routed experts take no adapter"
    elif lora.targets and module.split(".")[-1] not in lora.targets:
        reason = "--lora-target-modules leaves its module out"
    else:
        reason = "this model has no such projection"
    return f"its tensor {name:.200} cannot be applied: {reason}."


def _factors(
    trained_as: str,
    pair: Mapping[str, tuple[str, Found]],
    config: PeftConfig,
    modules: Shapes,
    lora: LoraSpec,
) -> Factors:
    module = without_root(trained_as)
    if len(pair) < 2:
        raise StartupError(f"it has only the factor {min(pair)} of {trained_as}.")
    if not config.targets(trained_as):
        raise StartupError(f"it has factors for {trained_as}, which its {CONFIG_FILE} does not target.")
    rank, scale = config.rank_and_scale(trained_as)
    outputs, inputs = modules[module]
    if rank > lora.rank:
        raise StartupError(
            f"{trained_as} has rank {rank}, above the limit of {lora.rank}; raise --max-lora-rank."
        )
    if not abs(scale) <= _LIMITS["float32"]:
        raise StartupError(f"its lora_alpha for {trained_as} is too large.")
    values = []
    for (name, found), shape in ((pair["A"], (rank, inputs)), (pair["B"], (outputs, rank))):
        if found.shape != shape:
            raise StartupError(
                f"its tensor {name} has the shape {list(found.shape)}, but this model and its rank of {rank} "
                f"imply {list(shape)}."
            )
        wide = _read(name, found, 0, math.prod(shape))
        if not (np.abs(wide) <= _LIMITS[lora.dtype]).all():
            raise StartupError(f"its tensor {name} has values that are not finite in {lora.dtype}.")
        values.append(narrow(wide, lora.dtype).tobytes())
    return Factors(module, rank, scale, *values)


def _read(name: str, found: Found, first: int, count: int) -> NDArray[np.float32]:
    stored = found.stored(name, FLOAT_DTYPES)
    carrier = np.dtype(CARRIERS[stored.dtype])
    with found.path.open("rb") as file:
        data = os.pread(file.fileno(), count * carrier.itemsize, found.offset + first * carrier.itemsize)
    if len(data) < count * carrier.itemsize:
        raise StartupError(f"{found.path} was cut short while it was read; load it again.")
    return stored.widen(np.frombuffer(data, carrier))


def _check_copy(name: str, found: Found, module: str, base: Mapping[str, Found]) -> None:
    """PEFT saves the embedding or the head whole if it is a target, and loads that over the model's."""
    own = {without_root(one): tensor for one, tensor in base.items()}
    original = own.get(f"{module}.weight") or own.get(f"{EMBEDDING}.weight")  # a tied head is not stored
    if not (original and original.shape == found.shape and _are_equal(name, found, original)):
        raise StartupError(
            f"it holds {name:.200} whole, which differs from the model's, as after tokens were added or "
            "trained; merge the adapter into its model, or save it with save_embedding_layers=False."
        )


def _are_equal(name: str, copy: Found, original: Found) -> bool:
    """The copy may have been rounded to the dtype in which the adapter was trained."""
    count, dtype = math.prod(copy.shape), copy.stored(name, FLOAT_DTYPES).dtype
    width: Dtype = "bfloat16" if dtype == "bfloat16" else "float16" if dtype == "float16" else "float32"
    for first in range(0, count, _COMPARED_VALUES):
        size = min(_COMPARED_VALUES, count - first)
        saved, own = (narrow(_read(name, one, first, size), width) for one in (copy, original))
        if not np.array_equal(saved, own):
            return False
    return True
