"""Products of bf16 pairs on Intel's tile registers (AMX).

Sixteen inputs of a block of PAIRS are two tiles as they lie. An output takes them in rising order whatever
the number of rows, so the products are batch-invariant. An emulated target runs the same code over plain
functions that do what Intel's manual says of each instruction, with the registers in scratch.
"""

from collections.abc import Callable

from llvmlite import ir
from numba import types

from ninelives.kernels.cpu.encoding import BFLOAT16, PAIRS
from ninelives.kernels.cpu.native.language import (
    I8,
    INT,
    TARGET,
    Builder,
    Value,
    call,
    floats,
    ints,
    kernel,
    longs,
    octets,
    prefetch,
    primitive,
    read,
    shorts,
)

_IS_ON = TARGET.tiles.has_amx
_SIDE, _LINE = 16, 64  # a tile's most rows, and the bytes in one
_TILE_BYTES, _BLOCK_LINE = _SIDE * _LINE, 2 * _LINE
_WIDTHS_AT, _HEIGHTS_AT = 16, 48  # in the configuration
# The sums are 0 to 3, as [half of the rows][half of the outputs]. Then come the rows, and then the weights.
_INPUTS, _WEIGHTS = 4, 6


_Operation = Callable[..., None]  # takes the scratch, which begins with the configuration, and its operands


def _instruction(name: str, tiles: tuple[int, ...], operands: int, emulation: _Operation) -> _Operation:
    """Bind an instruction to its registers. Its operands are none, or an address and a stride."""
    if TARGET.is_emulated or not _IS_ON:
        return kernel(emulation)

    def emit(b: Builder, scratch: Value, *rest: Value) -> None:
        memory = rest if tiles else (scratch,)
        pointers = [b.inttoptr(address, I8.as_pointer()) for address in memory[:1]]
        call(b, f"llvm.x86.{name}", ir.VoidType(), *map(I8, tiles), *pointers, *memory[1:])

    return primitive(types.void, *[INT] * (1 + operands))(emit)


@kernel
def _register(scratch: int, tile: int) -> tuple[int, int]:
    """Return an emulated tile's address and height. The real ones fault if they are not configured."""
    is_set_up = octets(scratch)[0] == 1 and shorts(scratch + _WIDTHS_AT)[tile] == _LINE
    return scratch + _LINE + tile * _TILE_BYTES, octets(scratch + _HEIGHTS_AT)[tile] if is_set_up else 0


def _mover(name: str, tile: int, is_load: bool) -> _Operation:
    def move(scratch: int, address: int, stride: int) -> None:
        tile_address, rows = _register(scratch, tile)
        for index in range(rows * _SIDE):
            inner, outer = tile_address + 4 * index, address + index // _SIDE * stride + index % _SIDE * 4
            longs(inner if is_load else outer)[0] = longs(outer if is_load else inner)[0]

    return _instruction(name, (tile,), 2, move)


def _clear(scratch: int) -> None:
    for index in range(8 * _SIDE * _SIDE):
        longs(scratch + _LINE)[index] = 0


def _multiplier(sums: int, inputs: int, weights: int) -> _Operation:
    def add_products(scratch: int) -> None:
        (c, rows), (a, _), (b, in_features) = (
            _register(scratch, sums),
            _register(scratch, inputs),
            _register(scratch, weights),
        )
        for index in range(rows * _SIDE):
            row, column = index // _SIDE, index % _SIDE
            for k in range(2 * in_features):
                weight = read(BFLOAT16, b + k // 2 * _LINE, 2 * column + k % 2)
                floats(c)[index] += read(BFLOAT16, a + row * _LINE, k) * weight

    return _instruction("tdpbf16ps", (sums, inputs, weights), 0, add_products)


_configure = _instruction("ldtilecfg", (), 0, _clear)
_load_upper, _load_lower, _load_left, _load_right = (
    _mover("tileloadd64", tile, True) for tile in range(4, 8)
)
_store_0, _store_1, _store_2, _store_3 = (_mover("tilestored64", tile, False) for tile in range(4))
_add_0, _add_1, _add_2, _add_3 = (_multiplier(n, _INPUTS + n // 2, _WEIGHTS + n % 2) for n in range(4))


@kernel
def takes(kind: int, in_features: int) -> bool:
    return _IS_ON and kind == PAIRS and in_features % _SIDE == 0


@kernel
def _set_up(scratch: int, upper: int, lower: int) -> None:
    for word in range(_LINE // 8):
        ints(scratch)[word] = 0
    octets(scratch)[0] = 1  # the palette
    for tile in range(8):
        is_lower = tile // 2 == 1 or tile == _INPUTS + 1
        rows = _SIDE if tile >= _WEIGHTS else lower if is_lower else upper
        octets(scratch + _HEIGHTS_AT)[tile], shorts(scratch + _WIDTHS_AT)[tile] = rows, _LINE if rows else 0
    _configure(scratch)


@kernel
def multiply(packed: int, in_features: int, rows: int, x: int, x_step: int, sums: int, scratch: int) -> None:
    """Set sums[rows][BLOCK_N] to the rows' products with one packed block of `in_features` pairs."""
    for first in range(0, rows, 2 * _SIDE):
        upper, lower = min(rows - first, _SIDE), min(max(rows - first - _SIDE, 0), _SIDE)
        inputs, outputs = x + first * x_step, sums + first * _BLOCK_LINE
        _set_up(scratch, upper, lower)  # which zeroes every tile
        for k in range(0, in_features, _SIDE):
            weights = packed + k * _BLOCK_LINE
            for line in range(0, 0 if first else 2 * _TILE_BYTES, _LINE):
                prefetch(weights + 8 * _TILE_BYTES + line)
            _load_left(scratch, weights, _BLOCK_LINE)
            _load_right(scratch, weights + _LINE, _BLOCK_LINE)
            _load_upper(scratch, inputs + 4 * k, x_step)
            _add_0(scratch)
            _add_1(scratch)
            if lower:
                _load_lower(scratch, inputs + _SIDE * x_step + 4 * k, x_step)
                _add_2(scratch)
                _add_3(scratch)
        _store_0(scratch, outputs, _BLOCK_LINE)
        _store_1(scratch, outputs + _LINE, _BLOCK_LINE)
        if lower:
            _store_2(scratch, outputs + _SIDE * _BLOCK_LINE, _BLOCK_LINE)
            _store_3(scratch, outputs + _SIDE * _BLOCK_LINE + _LINE, _BLOCK_LINE)
