"""Matmuls with packed weights: projections, gated pairs and routed experts."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import groupby

import numpy as np

from ninelives.kernels.cpu import packed_weights
from ninelives.kernels.cpu.encoding import (
    ACTIVATIONS,
    BLOCK_WORDS,
    COMBINE,
    GROUP,
    INPUT_HEADER_BYTES,
    LOOKUP,
    MATMUL,
    MOST_STREAMS,
    NARROW,
    QUANTISE_ROWS,
    ROUTE,
    SCORINGS,
    TAKE,
    WIDENED_INPUTS,
    padded,
    row_tasks,
)
from ninelives.kernels.cpu.lora import Arenas, Lora
from ninelives.kernels.cpu.packed_weights import PackedWeight
from ninelives.kernels.cpu.stream import Rows, Stream
from ninelives.kernels.lora import LoraShape
from ninelives.kernels.projections import Expert, ExpertBiases, Routing
from ninelives.specs.model import Activation
from ninelives.weights.quantised import Weight
from ninelives.weights.stored import Stored

_BLOCK_BYTES = 384 << 10  # of input rows, which stay in the L2 cache while all the weights pass
_MIN_BLOCK_TILES = 4  # below this, the weights' trips from memory would cost more than the cache saves
_MIN_TASKS = 4  # for each thread; with fewer, tasks of several blocks of outputs would be shared unevenly


class _Matmul:
    """Matrices of one shape, one for each expert if there are experts. A set of two is a gate and an up."""

    def __init__(
        self,
        stream: Stream,
        sets: Sequence[Sequence[PackedWeight]],
        block_rows: int = 0,
        activation: Activation | None = None,
    ) -> None:
        first, tile_rows = sets[0][0], stream.tiles.matmul_rows
        self._stream = stream
        self._members = len(sets[0])
        self._activation = ACTIVATIONS[activation] if activation else 0
        self._n_blocks = first.n_blocks
        self.out_features, self.in_features = first.out_features, first.in_features
        packed_weights.choose_arithmetic(stream, [matrix for members in sets for matrix in members])
        self._is_paired, self._input_codes = first.is_paired, first.input_codes
        self._order = self._input_codes.order() if self._input_codes else None
        self._most_streams = MOST_STREAMS if self._input_codes else 2  # the floating-point tile takes a pair
        if stream.tiles.prefers_one_stream:
            self._most_streams = 1
        self.code_run = first.code_run
        self._descriptors = packed_weights.load(stream, sets)
        tile_bytes = tile_rows * first.in_features * (2 if self._is_paired or self._input_codes else 4)
        fitting = tile_rows * max(_MIN_BLOCK_TILES, _BLOCK_BYTES // tile_bytes)
        self.block_rows = block_rows or fitting
        self._bind()

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._bind()

    def _bind(self) -> None:
        """Do what holds only in this process."""
        stream = self._stream
        self.address = stream.hold_for_good(packed_weights.table_of(self._descriptors))
        unpacked = 2 * self.in_features if self._input_codes else 0  # room for FP4's codes and scales
        output_bytes = 4 * (WIDENED_INPUTS + self._members * self._most_streams * self.block_rows) + unpacked
        stream.need_scratch(2 * stream.tiles.lanes * output_bytes)

    @property
    def input_form(self) -> Hashable:
        """Matmuls of one form can share what `narrowed` returns."""
        return self._input_codes or self._is_paired

    def narrowed(self, x: Rows) -> Rows:
        """Return the rows in the form that `push` takes."""
        if self._order is not None:
            x = self._stream.columns(x, self._order)
        stream, tasks, wide = self._stream, row_tasks(x.count), (x.address, x.stride, x.count, x.width)
        if codes := self._input_codes:
            block_bytes = INPUT_HEADER_BYTES + codes.block * codes.bits // 8
            y = stream.rows(x.count, x.width // codes.block * block_bytes // 4)
            stream.push(
                QUANTISE_ROWS, tasks, *wide, y.address, y.stride, codes.block, codes.bits, codes.weight_bits
            )
            return y
        if self._is_paired:
            y = stream.rows(x.count, x.width // 2)
            stream.push(NARROW, tasks, *wide, y.address, y.stride)
            return y
        return x

    def push(self, x: Rows, y: Rows, column: int = 0, add: Rows | None = None) -> None:
        self.push_blocks(x, y, -(-x.count // self.block_rows), 0, column, add)

    def push_blocks(
        self, x: Rows, y: Rows, blocks: int, schedule: int, column: int = 0, add: Rows | None = None
    ) -> None:
        most = min(self._most_streams, blocks * self._n_blocks // (_MIN_TASKS * self._stream.threads))
        n_tasks = -(-self._n_blocks // max(most, 1)) if x.count <= blocks else self._n_blocks
        self._stream.push(
            MATMUL, blocks * n_tasks, x.address, x.stride, x.count, blocks, schedule,
            self.address, self._members, self._activation, n_tasks, self.out_features,
            0 if add is None else add.address + 4 * column, y.address + 4 * column, y.stride,
        )  # fmt: skip


class Linear:
    """Neighbouring plain weights of one dtype make one matmul. Any other weight makes its own."""

    def __init__(self, stream: Stream, weights: Sequence[Weight], biases: Sequence[Stored]) -> None:
        self._stream = stream
        self._matmuls: list[tuple[int, _Matmul]] = []
        self._out_features = 0
        formats = [packed_weights.stack_key(part) or index for index, part in enumerate(weights)]
        for _, members in groupby(range(len(weights)), formats.__getitem__):
            run = list(members)
            parts = slice(run[0], run[-1] + 1)
            stacked = PackedWeight(stream, weights[parts], [bias.widened() for bias in biases[parts]])
            self._matmuls.append((self._out_features, _Matmul(stream, [[stacked]])))
            self._out_features += stacked.out_features

    def __call__(self, x: Rows, add: Rows | None = None) -> Rows:
        y = self._stream.rows(x.count, self._out_features)
        inputs: dict[Hashable, Rows] = {}
        for column, matmul in self._matmuls:
            if matmul.input_form not in inputs:
                inputs[matmul.input_form] = matmul.narrowed(x)
            matmul.push(inputs[matmul.input_form], y, column, add)
        return y

    def lookup(self, tokens: Rows) -> Rows:
        stream, ((_, matmul),) = self._stream, self._matmuls
        y = stream.rows(tokens.count, matmul.in_features)
        stream.push(LOOKUP, y.count, tokens.address, matmul.address, y.address, y.stride, matmul.code_run)
        return y


class Glu:
    def __init__(
        self, stream: Stream, weights: Sequence[Weight], biases: Sequence[Stored], activation: Activation
    ) -> None:
        self._stream = stream
        widened = [bias.widened() for bias in biases]
        pair = [PackedWeight(stream, [weight], widened[at : at + 1]) for at, weight in enumerate(weights)]
        self._matmul = _Matmul(stream, [pair], activation=activation)

    def __call__(self, x: Rows, add: Rows | None = None) -> Rows:
        y = self._stream.rows(x.count, self._matmul.out_features)
        self._matmul.push(self._matmul.narrowed(x), y, add=add)
        return y


class Experts:
    """A step's (token, expert) pairs are sorted by expert, so that each expert's weights are read once."""

    def __init__(
        self,
        stream: Stream,
        experts: Sequence[Expert],
        routing: Routing,
        activation: Activation,
        first: int,
        biases: ExpertBiases | None,
    ) -> None:
        self._stream = stream
        self._local_experts = (first, first + len(experts))
        self._routing = routing
        self._bias_and_gains = [
            None if values is None else np.array(values, np.float32)
            for values in (routing.bias, routing.gains)
        ]
        packed = [
            [
                PackedWeight(stream, [weight], [biases[part][at]] if biases else [])
                for part, weight in enumerate(expert)
            ]
            for at, expert in enumerate(experts)
        ]
        self._gate_up = _Matmul(stream, [[gate, up] for gate, up, _ in packed], activation=activation)
        self._down = _Matmul(stream, [[down] for _, _, down in packed], self._gate_up.block_rows)

    def __call__(self, x: Rows, logits: Rows, add: Rows | None) -> Rows:
        stream, routing, block_rows = self._stream, self._routing, self._gate_up.block_rows
        count, top_k = logits.width, routing.top_k
        stream.need_scratch(12 * padded(count))
        pairs = x.count * top_k
        blocks = min(self._local_experts[1] - self._local_experts[0], pairs) + pairs // block_rows  # at most
        topk_ids = stream.hold(np.empty(4 * pairs + BLOCK_WORDS * blocks, np.int64))
        weights, places, sources, schedule = (topk_ids + 8 * pairs * part for part in range(1, 5))
        stream.push(
            ROUTE, row_tasks(x.count), logits.address, logits.stride, x.count, count, top_k,
            SCORINGS[routing.scoring], routing.renormalise, topk_ids, weights,
            *(0 if values is None else stream.hold(values) for values in self._bias_and_gains),
            routing.groups, routing.top_groups,
        )  # fmt: skip
        stream.push(
            GROUP, 1, topk_ids, pairs, top_k, count, block_rows, places, sources, schedule, blocks,
            *self._local_experts,
        )  # fmt: skip
        # The inputs are spent once `inner` is computed, so the outputs take their place.
        grouped, inner = stream.rows(pairs, x.width), stream.rows(pairs, self._gate_up.out_features)
        stream.push(
            TAKE,
            row_tasks(pairs),
            x.address,
            x.stride,
            pairs,
            x.width,
            sources,
            grouped.address,
            grouped.stride,
        )
        self._gate_up.push_blocks(self._gate_up.narrowed(grouped), inner, blocks, schedule)
        self._down.push_blocks(self._down.narrowed(inner), grouped, blocks, schedule)
        y = stream.rows(x.count, x.width)
        stream.push(
            COMBINE, row_tasks(x.count), grouped.address, y.stride, x.count, x.width, top_k, places,
            weights, 0 if add is None else add.address, y.address,
        )  # fmt: skip
        return y


class CpuProjections:
    _stream: Stream

    def linear(self, weights: Sequence[Weight], biases: Sequence[Stored]) -> Linear:
        return Linear(self._stream, weights, biases)

    def glu(self, weights: Sequence[Weight], biases: Sequence[Stored], activation: Activation) -> Glu:
        return Glu(self._stream, weights, biases, activation)

    @cached_property
    def _arenas(self) -> Arenas:
        return Arenas()

    def lora(self, shape: LoraShape) -> Lora:
        return Lora(self._stream, self._arenas, shape)

    def experts(
        self,
        experts: Sequence[Expert],
        routing: Routing,
        activation: Activation,
        first: int = 0,
        biases: ExpertBiases | None = None,
    ) -> Experts:
        return Experts(self._stream, experts, routing, activation, first, biases)
