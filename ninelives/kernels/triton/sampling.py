"""Turns draws into tables and launches, and the device's sums into scores."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ninelives.kernels.draw import Ids, Mask, SamplingRow
from ninelives.kernels.interface import Later
from ninelives.kernels.triton import picking
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.language import cdiv, next_power_of_2
from ninelives.messages.steps import Score

_BLOCK = 1024  # tokens of a program, where a row has many programs
_ROW_BLOCK = 4096  # tokens of a step, where it has one
_Edits = tuple[Ids, NDArray[np.float64]]


def sample(device: Device, logits: Tensor, draws: Sequence[SamplingRow]) -> Tensor:
    (rows, vocab), count = logits.shape, cdiv(logits.shape[1], _BLOCK)
    top_ks = [draw.top_k if 0 < draw.top_k < vocab else 0 for draw in draws]
    filtered = [row for row, draw in enumerate(draws) if draw.temperature and (top_ks[row] or draw.top_p < 1)]
    masks = {row: mask for row, draw in enumerate(draws) if (mask := _mask(draw, vocab)) is not None}
    settings, keys, words, floors, filtered_rows, *edits = device.stager.send(
        np.array([(d.temperature, d.top_p, _log(d.min_p), d.repetition) for d in draws], np.float64),
        _keys(draws, top_ks, list(masks)),
        np.array(list(masks.values()) or [np.zeros(1, np.int32)], np.int32),
        np.full(rows, -np.inf, np.float32),
        np.array(filtered, np.int64),
        *_biases(draws, vocab),
        *_penalties(draws, vocab),
    )
    work = device.empty(rows, vocab, dtype=torch.float32)
    merits = device.empty(rows, count, dtype=torch.float64)
    sound, picks = (device.empty(rows, count, dtype=torch.int32) for _ in range(2))
    picking.mask_logits[rows, count](logits.contiguous(), keys, words, work, sound, vocab, _BLOCK)
    for is_penalty, (places, shifts) in enumerate((edits[:2], edits[2:])):
        if len(places):
            picking.edit_logits[cdiv(len(places), _BLOCK),](
                work, places, shifts, settings, len(places), is_penalty, vocab, _BLOCK
            )
    if filtered:
        needed = max(top_ks[row] or vocab for row in filtered)
        ordered = _largest(work if len(filtered) == rows else work.index_select(0, filtered_rows), needed)
        picking.find_floors[len(filtered),](
            work, ordered, filtered_rows, settings, keys, floors, needed, vocab, _ROW_BLOCK, num_warps=16
        )
    peaks = work.amax(1) if any(draw.temperature for draw in draws) else floors  # a greedy row reads none
    picking.pick_in_blocks[rows, count](work, settings, keys, peaks, floors, merits, picks, vocab, _BLOCK)
    tokens = device.empty(rows, 1, dtype=torch.int64)
    picking.pick_tokens[rows,](merits, picks, sound, tokens, count, next_power_of_2(count))
    return tokens


def score(device: Device, logits: Tensor, tokens: Tensor, counts: Ids) -> Later[list[Score | None]]:
    logits, (rows, vocab), wanted = logits.contiguous(), logits.shape, counts.tolist()
    sums, ranks = device.empty(rows, 3, dtype=torch.float32), device.empty(rows, dtype=torch.int32)
    picking.score_rows[rows,](logits, tokens.contiguous(), sums, ranks, vocab, _ROW_BLOCK, num_warps=16)
    top_ids = device.empty(rows, 0, dtype=torch.int64)
    if most := max(wanted):
        merits = device.empty(rows, vocab, dtype=torch.int64)
        picking.order_logits[rows, cdiv(vocab, _BLOCK)](logits, merits, vocab, _BLOCK)
        top_ids = merits.topk(most).indices
    fetched = device.stager.fetch(sums, ranks, top_ids, logits.gather(1, top_ids).float())

    def scores() -> list[Score | None]:
        return [
            Score(own - peak - rest, rank, ids[:count], [top - peak - rest for top in tops[:count]])
            if rank
            else None
            for (own, peak, rest), rank, ids, tops, count in zip(
                *(array.tolist() for array in fetched()), wanted, strict=True
            )
        ]

    return scores


def _largest(work: Tensor, count: int) -> Tensor:
    ordered = work.sort(descending=True) if count == work.shape[1] else work.topk(count)
    return ordered.values.contiguous()


def _log(chance: float) -> float:
    return math.log(chance) if chance else -math.inf


def _keys(draws: Sequence[SamplingRow], top_ks: list[int], masked: list[int]) -> Ids:
    keys = np.full((len(draws), 3), -1, np.int64)
    keys[:, 0], keys[:, 1] = np.array([draw.key for draw in draws], np.uint64).view(np.int64), top_ks
    keys[masked, 2] = np.arange(len(masked))
    return keys


def _mask(draw: SamplingRow, vocab: int) -> Mask | None:
    """Fold the allowed and the banned tokens into the grammar's mask."""
    count = cdiv(vocab, 32)
    if not len(draw.allowed) and not len(draw.banned):
        return None if draw.mask is None else draw.mask[:count]
    words = _words(draw.allowed, count) if len(draw.allowed) else np.full(count, -1, np.int32)
    words &= ~_words(draw.banned, count)
    return words if draw.mask is None else words & draw.mask[:count]


def _words(ids: Ids, count: int) -> Mask:
    words = np.zeros(count, np.uint32)
    np.bitwise_or.at(words, ids // 32, (1 << ids % 32).astype(np.uint32))
    return words.view(np.int32)


def _biases(draws: Sequence[SamplingRow], vocab: int) -> _Edits:
    return _joined([(row * vocab + d.bias_ids, d.bias) for row, d in enumerate(draws) if len(d.bias_ids)])


def _penalties(draws: Sequence[SamplingRow], vocab: int) -> _Edits:
    return _joined(
        [
            (row * vocab + d.seen_ids, -(d.seen_counts * d.frequency + np.sign(d.seen_counts) * d.presence))
            for row, d in enumerate(draws)
            if len(d.seen_ids)
        ]
    )


def _joined(edits: Sequence[_Edits]) -> _Edits:
    places = np.concatenate([np.empty(0, np.int64), *(own for own, _ in edits)])
    return places, np.concatenate([np.empty(0), *(shifts for _, shifts in edits)])
