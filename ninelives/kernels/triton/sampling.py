"""Launches the sampler and the scores."""

import torch
from torch import Tensor

from ninelives.kernels.batch import ForwardBatch, Scores
from ninelives.kernels.triton import picking
from ninelives.kernels.triton.device import Device
from ninelives.kernels.triton.language import next_power_of_2
from ninelives.specs.rounding import cdiv

_BLOCK = 1024  # tokens of a program, where a row has many programs
_ROW_BLOCK = 4096  # tokens of a step, where it has one


def sample(device: Device, logits: Tensor, batch: ForwardBatch, first: int, *, processes: bool) -> Tensor:
    """If it `processes`, what it returns holds the processed logits."""
    (rows, vocab), blocks, leases = logits.shape, cdiv(logits.shape[1], _BLOCK), batch.leases
    work = device.empty(rows, vocab, dtype=torch.float32)
    block_maxima, block_is_finite = (
        device.empty(rows, blocks, dtype=one) for one in (torch.float32, torch.int32)
    )
    row_maxima, cuts = device.empty(rows, dtype=torch.float32), device.empty(rows, dtype=torch.int32)
    shared = {
        "work": work,
        "pick_seats": batch.pick_seats,
        "int_settings": leases.int_settings,
        "float_settings": leases.float_settings,
        "first": first,
        "vocab": vocab,
        "BLOCK": _BLOCK,
    }
    picking.process_logits[rows, blocks](
        logits=logits.contiguous(),
        pick_positions=batch.pick_positions,
        mask_rows=batch.inputs.mask_rows,
        masks=batch.masks,
        logs=leases.tokens,
        lengths=leases.lengths,
        token_counts=leases.token_counts,
        bias=leases.bias,
        block_maxima=block_maxima,
        block_is_finite=block_is_finite,
        log_width=leases.tokens.shape[1],
        **shared,
    )
    picking.find_cuts[rows,](
        block_maxima=block_maxima,
        row_maxima=row_maxima,
        cuts=cuts,
        BLOCKS=blocks,
        TILE=next_power_of_2(blocks),
        num_warps=16,
        **shared,
    )
    shared |= {
        "pick_positions": batch.pick_positions,
        "row_maxima": row_maxima,
        "cuts": cuts,
        "block_scores": block_maxima,
    }
    picking.score_blocks[rows, blocks](**shared)
    picking.pick_tokens[rows,](
        block_is_finite=block_is_finite,
        sampled=batch.outputs.sampled,
        BLOCKS=blocks,
        TILE=next_power_of_2(blocks),
        num_warps=16,
        **shared,
    )
    if processes:
        picking.keep_processed[rows, blocks](
            work=work,
            pick_seats=batch.pick_seats,
            float_settings=leases.float_settings,
            cuts=cuts,
            first=first,
            vocab=vocab,
            BLOCK=_BLOCK,
        )
    return work


def score(logits: Tensor, tokens: Tensor, counts: Tensor, scores: Scores, *, normalises: bool) -> None:
    rows, vocab = logits.shape
    picking.score_rows[rows,](
        logits=logits.contiguous(),
        tokens=tokens,
        counts=counts,
        top_ids=scores.ids,
        logprobs=scores.logprobs,
        columns=scores.ids.shape[1],
        vocab=vocab,
        BLOCK=_ROW_BLOCK,
        TILE=next_power_of_2(cdiv(vocab, _ROW_BLOCK)),
        NORMALISES=normalises,
        num_warps=16,
    )
