"""The `ForwardBatch`: all that a step reads and writes on the device, beside the weights and the caches.

A step has *rows*, one for each lease in it. Their *tokens* lie end to end. A *pick* is a token whose logits
are sampled: a row's last, and before it those that its drafts follow. Between steps a lease keeps its log,
its page table and its sampling settings at its *seat*.

The host says how many tokens each row has, and the device where the row starts, since only the device knows
how many drafts the step before has accepted. So a step can be launched before that one is read.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = Any
"""A backend's contiguous array, of int32 unless it says otherwise. Slices and reshapes share its memory."""
Ints = NDArray[np.int32]


class BatchShape(NamedTuple):
    """The sizes of a step. Its launches depend on nothing else if it `is_decode`."""

    rows: int
    tokens: int
    picks: int
    longest: int  # the most tokens in one row
    drafts: int  # the most in one row
    is_decode: bool  # no row has more than one token beside its drafts
    is_padded: bool = False  # it is a graph's, and a step may fill only part of it
    has_adapters: bool = False  # some row has a LoRA adapter

    def holds(self, other: "BatchShape") -> bool:
        fits = other.rows <= self.rows and other.tokens <= self.tokens and other.drafts <= self.drafts
        return fits and other.has_adapters == self.has_adapters


class LeaseArrays(NamedTuple):
    """What lasts from step to step, by seat. The host writes a seat when it opens a lease, and adds pages."""

    tokens: Array  # [seats, positions]: the log, and after it the drafts
    lengths: Array  # of the log
    computed: Array  # where the next row starts
    page_table: Array  # [seats, pages]
    window_table: Array  # the same, for groups with a window; an entry before the window names any page
    int_settings: Array  # int64, and the next float64, in the columns that `draw` names
    float_settings: Array
    token_counts: Array  # [seats, vocabulary], with the flags that `draw` names
    bias: Array  # [seats, vocabulary] in float32; -inf drops a token

    def table_for(self, window: int) -> Array:
        return self.window_table if window else self.page_table


class StepInputs(NamedTuple):
    """What the host says of one step. It crosses in one copy. A row of padding plans no token."""

    # By row
    seats: Array
    query_starts: Array  # the row's first token in the batch; -1 for padding
    planned_counts: Array  # of tokens, drafts included
    drafts: Array  # a row with any leaves its recurrent state as it is, until the pool's `commit`
    planned_starts: Array  # the earliest position at which it may start
    reaches: Array  # it has no page for this position, or any later one
    slots: Array  # of its recurrent state, or -1
    first_picks: Array  # or -1
    # By token
    token_rows: Array  # -1 for padding
    # The slot that gets the state after a position, or -1. A row's entries begin with its planned start, at
    # `query_start + row * max_drafts`. It is empty for a model with no recurrent state.
    saves: Array
    # By pick
    picks: Array  # its token in the batch; -1 for padding
    mask_rows: Array  # in `ForwardBatch.masks`, or -1
    logprobs: Array  # how many of the likeliest tokens to report, or -1 for no score


class StepOutputs(NamedTuple):
    """What the host reads of one step. It crosses in one copy."""

    starts: Array  # by row, as are the next three
    faults: Array  # 0, NON_FINITE or NO_TOKEN
    num_sampled: Array  # the row's new tokens, which are its first picks
    matches: Array  # the length of the n-gram that its next drafts follow, or 0
    guesses: Array  # [rows, max_drafts]: those drafts
    sampled: Array  # by pick


class Scores(NamedTuple):
    """Column 0 has the token's own rank, or 0 for no score, and its logprob. The likeliest tokens follow."""

    ids: Array
    logprobs: Array  # float32


class RopeAxes(NamedTuple):
    """Positions on three axes: time, row and column."""

    offsets: Array  # [tokens, 3]: what to add to the token's position on each axis
    of_pairs: Array  # the axis of each rotated pair of a head


class MediaRows(NamedTuple):
    """The tokens of a step that stand for pictures. A step that has any is no decode step."""

    places: Array  # their tokens in the batch, rising
    outputs: tuple[Any, ...]  # the tower's, as activations with a row for each place
    # By token of the batch, for a bidirectional tower: the end of the token's span, or 0 outside one.
    visible_ends: Array | None = None


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class ForwardBatch:
    """Views of persistent arrays. One shape has the same addresses in every step, so it can be replayed."""

    shape: BatchShape
    max_drafts: int
    leases: LeaseArrays
    inputs: StepInputs
    host: StepInputs  # the same in numpy, for planning launches
    outputs: StepOutputs
    masks: Array  # [picks, words]: token i is allowed if bit i % 32 of word i // 32 is set
    scores: Scores  # by pick

    # `Kernels.prepare` writes these, and `outputs.starts`.
    counts: Array  # by row: its tokens, which are none if its log has ended
    tokens: Array  # by token, as are the next two
    positions: Array  # -1 for a token that no row has
    save_slots: Array  # gets the state after the token, or -1; `Kernels.accept` clears rejected drafts'
    pick_seats: Array  # by pick, or -1 for none
    pick_positions: Array  # of the token to be sampled

    last_tokens: Array  # by row, from `Kernels.accept`: its last token that stands
    previous_tokens: Array  # by token: the one before it in the batch
    draft: "ForwardBatch | None" = None  # one token a row, for a head that makes this step's drafts
    plans: dict[object, Any] = field(default_factory=dict)  # what a backend or a pool has derived from it
    rope_offsets: Array | None = None  # `RopeAxes.offsets`, for a model whose positions have axes
    media: MediaRows | None = None


def split_rows(counts: Ints, size: int) -> Ints:
    """Cut rows into tiles of at most `size` tokens. Return each tile's row, and its first token in that."""
    tiles = -(-counts // size)
    rows = np.repeat(np.arange(len(counts)), tiles)
    firsts = (np.arange(len(rows)) - (np.cumsum(tiles) - tiles)[rows]) * size
    return np.stack([rows, firsts], 1).astype(np.int32)


def tile_counts(batch: ForwardBatch) -> Ints:
    """The tokens to make tiles for. A decode step's follow from its shape; kernels skip empty ones."""
    shape = batch.shape
    return np.full(shape.rows, shape.longest, np.int32) if shape.is_decode else batch.host.planned_counts
