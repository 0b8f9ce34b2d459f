"""The tensors of a safetensors checkpoint, each of which must be taken or knowingly skipped.

The safetensors package reads and checks the headers. `Stored` maps the values, because the package gives
bfloat16 and FP8 only through torch. `benchmarks/reading_weights.py` measures what that would cost.
"""

import functools
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open

from ninelives.errors import StartupError, UnreadableWeights
from ninelives.specs.tensors import StoredDtype, Tensor
from ninelives.weights.stored import FLOAT_DTYPES, Stored

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_OTHERS = (".", "consolidated")  # hidden files, and Mistral's copy of the weights under its own names
_LENGTH_BYTES = 8  # a file starts with the length of its header
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_SAMPLED_ROWS = 32
_ROUNDING = 2**-8  # of bfloat16, as a copy may be stored in another dtype
_DTYPES: dict[str, StoredDtype] = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "I8": "int8",
    "U8": "uint8",
    "I32": "int32",
    "I64": "int64",
}
_SPELLINGS = {dtype: spelling for spelling, dtype in _DTYPES.items()}


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class Found(NamedTuple):
    """A tensor of any dtype. Only one that is taken must have a dtype that is served."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    spelling: str  # of its dtype, in the header
    size_bytes: int

    def stored(self, name: str, dtypes: Sequence[StoredDtype]) -> Stored:
        if _DTYPES.get(self.spelling) not in dtypes:
            wanted = " or ".join(_SPELLINGS[dtype] for dtype in dtypes)
            raise StartupError(f"The tensor {name} is stored as {self.spelling}; it must be {wanted}.")
        return Stored(self.path, self.offset, self.shape, _DTYPES[self.spelling])


class Checkpoint:
    """Every method raises StartupError for files that cannot work."""

    def __init__(self, tensors: Mapping[str, Found | Stored]) -> None:
        self._left = dict(tensors)
        self.left_bytes = sum(found.size_bytes for found in tensors.values())  # neither taken nor skipped

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Read only the headers."""
        return cls(find_tensors(folder))

    def names(self) -> list[str]:
        return list(self._left)

    def has(self, name: str) -> bool:
        return name in self._left

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._left[name].shape

    def likeness(self, forecast: Tensor) -> int:
        """Score a stored tensor against a forecast: one point each for the name, the dtype and the shape."""
        if (found := self._left.get(forecast.name)) is None:
            return 0
        dtype = found.dtype if isinstance(found, Stored) else _DTYPES.get(found.spelling)
        is_alike = dtype == forecast.dtype or {dtype, forecast.dtype} <= set(FLOAT_DTYPES)
        return 1 + is_alike + (found.shape == forecast.shape)

    def skip(self, is_needless: Callable[[str], bool]) -> None:
        self.drop(*filter(is_needless, self._left))

    def drop(self, *names: str) -> None:
        """Skip those of these tensors that are there."""
        for name in filter(self.has, names):
            self.left_bytes -= self._left.pop(name).size_bytes

    def take_flat(self, name: str, dtypes: Sequence[StoredDtype] = FLOAT_DTYPES) -> Stored:
        """Take a tensor of any shape, as a vector. Writers store one number as [], [1] or [1, 1]."""
        shape = self._left[name].shape if self.has(name) else ()
        if 0 in shape:
            raise StartupError(f"The tensor {name} is empty; download it again.")
        stored = self.take(name, *shape, dtypes=dtypes)
        return stored.seen_as((math.prod(shape),), stored.dtype)

    def take(self, name: str, *shape: int, dtypes: Sequence[StoredDtype] = FLOAT_DTYPES) -> Stored:
        found = self._left.pop(name, None)
        if found is None:
            raise StartupError(f"The checkpoint lacks the tensor {name}, which config.json calls for.")
        self.left_bytes -= found.size_bytes
        stored = found if isinstance(found, Stored) else found.stored(name, dtypes)
        if stored.shape != shape:
            raise StartupError(
                f"The tensor {name} has the shape {list(stored.shape)}, "
                f"but config.json implies {list(shape)}."
            )
        return stored

    def differs(self, name: str, other: str) -> bool:
        """Whether both matrices are there, and unequal in a sample of their rows. Neither is taken."""
        found = [self._left.get(one) for one in (name, other)]
        first, second = (one.stored(name, FLOAT_DTYPES) if isinstance(one, Found) else None for one in found)
        if first is None or second is None:
            return False
        if first.shape != second.shape or len(first.shape) != 2:
            return True
        rows = range(0, first.shape[0], 1 + first.shape[0] // _SAMPLED_ROWS)
        pairs = ([one.part(range(row, row + 1)).widened() for one in (first, second)] for row in rows)
        return not all(np.allclose(one, two, rtol=_ROUNDING, atol=1e-6) for one, two in pairs)

    def check_all_taken(self) -> None:
        if self._left:
            others = f" (and {len(self._left) - 1} more)" if len(self._left) > 1 else ""
            raise StartupError(
                f"The checkpoint holds the tensor {min(self._left)}{others}, "
                "which the model in config.json has no use for."
            )


def find_tensors(folder: Path) -> dict[str, Found]:
    """Read only the headers. Raises StartupError."""
    return _read_shards(folder) if _is_sharded(folder) else _read_unindexed(folder)


def find_inner_tensors(folder: Path, inner: Sequence[str]) -> dict[str, Found]:
    """Find the tensors in these subfolders, and prefix each name with its folder. Raises StartupError."""
    return {f"{one}.{name}": found for one in inner for name, found in find_tensors(folder / one).items()}


def _is_sharded(folder: Path) -> bool:
    return (folder / _INDEX).exists() and not (folder / _SINGLE).exists()


def _read_unindexed(folder: Path) -> dict[str, Found]:
    """The one file of the usual name, or else all the files, whatever their names."""
    paths = sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith(_OTHERS))
    for path in paths if folder / _SINGLE not in paths else ():
        if (numbered := re.search(r"-of-(\d+)$", path.stem)) and len(paths) < int(numbered[1]):
            raise UnreadableWeights(
                f"{folder} has {len(paths)} of {int(numbered[1])} weights files; download it again."
            )
    tensors: dict[str, Found] = {}
    for path in paths if paths and folder / _SINGLE not in paths else [folder / _SINGLE]:
        for name, found in read_header(path).items():
            if (first := tensors.setdefault(name, found)) is not found:
                raise StartupError(f"{first.path} and {path.name} both hold the tensor {name}; remove one.")
    return tensors


def _read_shards(folder: Path) -> dict[str, Found]:
    index = folder / _INDEX
    try:
        homes = msgspec.json.decode(index.read_bytes(), type=_Index).weight_map
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise UnreadableWeights(f"{index} is not a readable index ({error}); download it again.") from None
    shards = {}
    for file in sorted(set(homes.values())):
        if Path(file).name != file or "\0" in file:
            raise StartupError(f"{index} names {file!r}, which is not a file in its own folder.")
        shards[file] = read_header(folder / file)
    tensors = {name: found for shard in shards.values() for name, found in shard.items()}
    for name, file in homes.items():
        if name not in shards[file]:
            raise StartupError(f"{index} places the tensor {name} in {file}, which does not hold it.")
        tensors[name] = shards[file][name]
    return tensors


def read_header(path: Path) -> dict[str, Found]:
    """The package gives no offsets, but it checks that the tensors fill the file end to end."""
    tensors = {}
    try:
        with _header_copy(path) as (copy, offset), safe_open(copy, "numpy") as header:
            for name in header.offset_keys():
                entry = header.get_slice(name)
                shape, spelling = tuple(entry.get_shape()), entry.get_dtype()
                size_bytes = math.prod(shape) * _bits(spelling) // 8
                tensors[name] = Found(path, offset, shape, spelling, size_bytes)
                offset += size_bytes
    except FileNotFoundError:
        advice = "only safetensors are read, so download it again or convert the model"
        raise UnreadableWeights(f"The weights file {path} is missing; {advice}.") from None
    except OSError as error:
        raise UnreadableWeights(
            f"The weights file {path} cannot be read: {error.strerror or error}."
        ) from None
    except SafetensorError as error:
        raise UnreadableWeights(
            f"{path} is truncated, damaged or not a safetensors file ({error}); download it again."
        ) from None
    return tensors


@contextmanager
def _header_copy(path: Path) -> Iterator[tuple[Path, int]]:
    """Yield a file of the same size and header, with a hole for the values, and the header's end.

    The package maps what it opens, so a trainer that cut the file short meanwhile would kill the host.
    Where the system gives no such copy, it is the file itself.
    """
    with path.open("rb") as file, ExitStack() as held:
        size_bytes, length = os.fstat(file.fileno()).st_size, file.read(_LENGTH_BYTES)
        header_bytes = int.from_bytes(length, "little")
        header = length + file.read(header_bytes if header_bytes <= _MAX_HEADER_BYTES else 0)
        with suppress(AttributeError, OSError):
            copy = held.enter_context(os.fdopen(os.memfd_create("ninelives"), "wb", buffering=0))
            copy.truncate(size_bytes)
            link = Path(f"/proc/self/fd/{copy.fileno()}")
            if copy.write(header) == len(header) and link.exists():
                path = link
        yield path, _LENGTH_BYTES + header_bytes


@functools.cache
def _bits(spelling: str) -> int:
    """The first number in a dtype's name is its size, as in BF16, F8_E4M3 and F4. BOOL takes a byte."""
    number = re.search(r"\d+", spelling)
    return int(number[0]) if number else 8
