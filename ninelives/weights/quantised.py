"""The one form in which the kernels get a quantised weight, whatever format it is stored in."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ninelives.errors import InvariantError, StartupError
from ninelives.specs.quantisation import CODE_BITS, PACK_FACTORS, CodeType
from ninelives.specs.rounding import cdiv
from ninelives.specs.tensors import StoredDtype
from ninelives.weights.stored import FLOAT_DTYPES, Stored

INT4_PER_WORD = PACK_FACTORS["int4"]
INT8_MAX = 127
SYMMETRIC_ZERO = 8  # the zero point of int4 codes that have no `zeros`
FP8_MAX, LEAST_INPUT_MAX = 448.0, 1e-10  # a group of inputs is scaled so that its largest becomes FP8_MAX
INPUT_GROUPS = (32, 64, 128)  # that an FP8 product can take in one step
E2M1 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
CODE_DTYPES: dict[CodeType, StoredDtype] = {"fp8": "float8_e4m3fn", "int8": "int8"}  # the others are int32
BYTE_SCALES: dict[CodeType, StoredDtype] = {"nvfp4": "float8_e4m3fn", "mxfp4": "uint8"}


def _e4m3_values() -> NDArray[np.float32]:
    octets = np.arange(256)
    exponents, fractions = octets >> 3 & 15, (octets & 7) / 8
    sizes = np.where(exponents, (1 + fractions) * 2.0 ** (exponents - 7), fractions / 64)
    return np.where(octets & 127 == 127, np.nan, np.where(octets & 128, -sizes, sizes)).astype(np.float32)


E4M3 = _e4m3_values()  # of each byte


@dataclass(frozen=True, slots=True, kw_only=True)
class Quantised:
    """A weight is (code - zero point) times a scale. The tensors are read only as a backend packs them.

    Codes of 8 bits are float8_e4m3fn or int8 [out_features, in_features]. Codes of 4 bits are int32
    [in_features / 8, out_features], where input 8r + j lies in bits 4j to 4j + 3 of row r. Only int4 has
    `zeros` or `g_idx`. The group of an FP4 type is its pack factor, and its `block_rows` are 1.
    """

    name: str
    code_type: CodeType
    codes: Stored
    scales: Stored  # [groups, blocks of outputs], of any float type; e4m3 for nvfp4, and uint8 for mxfp4
    group_size: int  # inputs that share a scale, and at most in_features
    block_rows: int = 1  # outputs that share a scale
    zeros: Stored | None = None  # uint8, in the shape of the scales
    g_idx: Stored | None = None  # int32 [in_features]: each input's group, for act-order
    has_fp8_inputs: bool = False  # as declared: each token's inputs get a scale for each group, as they come
    global_scale: float = 1.0  # multiplies every scale of nvfp4

    def __post_init__(self) -> None:
        """The kernels take addresses on trust, so a format's slip must stop here."""
        out_features, in_features = self.shape
        is_int4 = self.code_type == "int4"
        groups = self.scales.shape[0] if self.g_idx else cdiv(in_features, self.group_size)
        scales = (groups, cdiv(out_features, self.block_rows))
        if self.group_size > in_features or (groups > 1 and self.group_size % PACK_FACTORS[self.code_type]):
            raise InvariantError(f"{self.name} has groups of {self.group_size} of {in_features} inputs")
        if not is_int4 and (self.zeros or self.g_idx):
            raise InvariantError(f"{self.name} has zeros or g_idx, which only int4 takes")
        if self.has_byte_scales and (self.group_size, self.block_rows) != (PACK_FACTORS[self.code_type], 1):
            raise InvariantError(f"{self.name} has blocks that {self.code_type} does not")
        if self.global_scale != 1 and self.code_type != "nvfp4":
            raise InvariantError(f"{self.name} has a global scale, which only nvfp4 takes")
        scale_dtypes = (BYTE_SCALES[self.code_type],) if self.has_byte_scales else FLOAT_DTYPES
        self._require("codes", self.codes, self.codes.shape, CODE_DTYPES.get(self.code_type, "int32"))
        self._require("scales", self.scales, scales, *scale_dtypes)
        self._require("zeros", self.zeros, scales, "uint8")
        self._require("g_idx", self.g_idx, (in_features,), "int32")

    @property
    def shape(self) -> tuple[int, ...]:
        rows, columns = self.codes.shape
        return (columns, INT4_PER_WORD * rows) if CODE_BITS[self.code_type] == 4 else (rows, columns)

    @property
    def has_byte_scales(self) -> bool:
        return self.code_type in BYTE_SCALES

    @property
    def num_groups(self) -> int:
        return self.scales.shape[0]

    @property
    def input_group(self) -> int:
        """The inputs that share a scale on a chip with FP8 arithmetic, or 0 if they stay unquantised."""
        is_even = self.group_size in INPUT_GROUPS and self.shape[1] % self.group_size == 0
        return self.group_size if self.has_fp8_inputs and is_even else 0

    def read_scales(self) -> NDArray[np.float32]:
        """Return [groups, out_features]."""
        if self.has_byte_scales:
            return np.asarray(self.scale_values()[self.scales.view()])
        return self._for_each_output(self.scales.widened())

    def scale_values(self) -> NDArray[np.float32]:
        """Return the scale that each of the 256 bytes stands for, with the global scale in it."""
        if self.code_type == "nvfp4":
            return E4M3 * np.float32(self.global_scale)
        octets = np.arange(256)
        return np.where(octets == 255, np.nan, 2.0 ** (octets - 127)).astype(np.float32)

    def read_zeros(self) -> NDArray[np.uint8]:
        """Return the zero points of int4 codes, as [groups, out_features]."""
        if self.zeros is None:
            return np.full((self.num_groups, self.shape[0]), SYMMETRIC_ZERO, np.uint8)
        return self._for_each_output(self.zeros.view())

    def read_g_idx(self) -> NDArray[np.int32] | None:
        """Return each input's group, or None if the groups are consecutive runs.

        A rank's slice of shuffled inputs keeps every group of the whole, however few of them it has of each.
        """
        if self.g_idx is None:
            return None
        groups = self.g_idx.view()
        if groups.min() < 0 or groups.max() >= self.num_groups:
            raise StartupError(
                f"The g_idx of {self.name} names a group outside 0 to {self.num_groups - 1}; "
                "download it again."
            )
        is_in_order = np.array_equal(groups, np.arange(len(groups)) // self.group_size)
        return None if is_in_order else np.array(groups, np.int32)

    def _for_each_output(self, values: NDArray[Any]) -> NDArray[Any]:
        return values if self.block_rows == 1 else values[:, np.arange(self.shape[0]) // self.block_rows]

    def _require(self, what: str, found: Stored | None, shape: tuple[int, ...], *dtypes: StoredDtype) -> None:
        if found and (found.shape != shape or found.dtype not in dtypes):
            raise InvariantError(
                f"the {what} of {self.name} are {found.dtype} {list(found.shape)}, "
                f"and not {' or '.join(dtypes)} {list(shape)}"
            )


@dataclass(frozen=True, slots=True)
class RoundedOnLoad(Stored):
    """A plain weight that gets its int8 codes as a backend on the CPU packs it, so that it is read only once.

    An output's scale is its largest magnitude over 127, and each weight becomes the nearest multiple.
    """

    source: Stored

    @classmethod
    def of(cls, source: Stored) -> Self:
        return cls(source.path, source.offset, source.shape, source.dtype, source)

    def read(self, rows: slice, columns: slice | None = None) -> NDArray[Any]:
        return self.source.read(rows, columns)

    def view(self) -> NDArray[Any]:
        return self.source.view()


Weight = Stored | Quantised  # each is [out_features, in_features]


def unpack_int4(words: NDArray[Any]) -> NDArray[np.uint8]:
    """Turn words [rows, n] into codes [rows, 8n], from the lowest bits of each word up."""
    octets = np.ascontiguousarray(words).view(np.uint8)
    return np.stack([octets & 15, octets >> 4], 2).reshape(len(words), -1)


def pack_int4(codes: NDArray[np.uint8]) -> NDArray[np.int32]:
    """Turn codes [in_features, out_features] into the words that `Quantised` holds."""
    words = np.zeros((len(codes) // INT4_PER_WORD, codes.shape[1]), np.uint32)
    for place in range(INT4_PER_WORD):
        words |= codes[place::INT4_PER_WORD].astype(np.uint32) << 4 * place
    return words.view(np.int32)


def reorder_int4(words: NDArray[Any], order: NDArray[np.int64]) -> NDArray[np.int32]:
    """Return the words that `Quantised` would hold if its inputs were taken in this order.

    It moves one code of each word at a time, so that no array is larger than the words.
    """
    unsigned, reordered = words.view(np.uint32), np.zeros(words.shape, np.uint32)
    for place in range(INT4_PER_WORD):
        rows, old_places = np.divmod(order[place::INT4_PER_WORD], INT4_PER_WORD)
        codes = unsigned[rows]
        codes >>= 4 * old_places[:, None].astype(np.uint32)
        codes &= 15
        codes <<= 4 * place
        reordered |= codes
    return reordered.view(np.int32)


def centred_zeros(count: int, zero: int = SYMMETRIC_ZERO) -> NDArray[np.int32]:
    """Return words whose eight zero points are all the same, for dummy weights."""
    return np.full(count, 0x11111111 * zero, np.uint32).view(np.int32)


def read_int4(words: Stored, rows: range, columns: range) -> NDArray[np.uint8]:
    """Read a window of the codes of a matrix whose int32 words each hold eight neighbouring columns."""
    first, skipped = divmod(columns.start, INT4_PER_WORD)
    window = words.part(rows, range(first, cdiv(columns.stop, INT4_PER_WORD)))
    return unpack_int4(window.view())[:, skipped : skipped + len(columns)]
