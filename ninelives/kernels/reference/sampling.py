"""Keyed sampling and scoring, one pick at a time, as `draw` defines them."""

import math

import numpy as np
import torch
from torch import Tensor

from ninelives.kernels import draw
from ninelives.kernels.batch import ForwardBatch, Ints, Scores


def sample(raw: Tensor, batch: ForwardBatch, pick: int, processed: Tensor | None = None) -> int:
    """`processed` gets the processed logits."""
    if not raw.isfinite().all():
        return draw.NON_FINITE
    seat, position = int(batch.pick_seats[pick]), int(batch.pick_positions[pick])
    ints = batch.leases.int_settings[seat].tolist()
    floats = batch.leases.float_settings[seat].tolist()
    logits = _adjusted(raw, batch, pick, ints, floats)
    tokens = (logits > -math.inf).nonzero()[:, 0]
    if not len(tokens):
        return draw.NO_TOKEN
    if floats[draw.TEMPERATURE] == 0:
        if processed is not None:
            processed[tokens] = logits[tokens]
        return int(logits.argmax())
    if 0 < ints[draw.TOP_K] < len(tokens):
        tokens = tokens[logits[tokens] >= logits.topk(ints[draw.TOP_K]).values[-1]]
    logits = logits[tokens].double()
    z = (logits - logits.max()) / floats[draw.TEMPERATURE]
    keep = z >= floats[draw.LOG_MIN_P]
    if floats[draw.TOP_P] < 1:
        order = logits.argsort(descending=True)
        probs = z.masked_fill(~keep, -math.inf)[order].softmax(0)
        keep &= logits >= logits[order][probs.cumsum(0) - probs < floats[draw.TOP_P]][-1]
    if processed is not None:
        processed[tokens[keep]] = _clamped(logits[keep] / floats[draw.TEMPERATURE])
    key = draw.noise_key(ints[draw.SEED_KEY], position)
    noise = -(-torch.from_numpy(draw.uniforms(key, tokens.numpy())).log()).log()
    return int(tokens[keep][(z + noise)[keep].argmax()])


def score(logits: Tensor, tokens: Ints, counts: Ints, scores: Scores, *, normalises: bool) -> None:
    for row in np.flatnonzero(counts >= 0).tolist():
        own = logits[row]
        token = int(tokens[row])
        count = int(counts[row])
        scores.ids[row, 0] = 0
        if token >= 0 and own.isfinite().all():
            top = own.argsort(descending=True, stable=True)[:count].tolist() if count else []
            scores.ids[row, : 1 + count] = [1 + int((own > own[token]).sum()), *top]
            values = own.log_softmax(0) if normalises else own
            scores.logprobs[row, : 1 + count] = values[[token, *top]].numpy()


def _adjusted(raw: Tensor, batch: ForwardBatch, pick: int, ints: list[int], floats: list[float]) -> Tensor:
    leases, seat, position = batch.leases, batch.pick_seats[pick], batch.pick_positions[pick]
    logits, is_dropped = _clamped(raw), np.zeros(len(raw), np.bool_)
    if ints[draw.IS_BIASED]:
        logits = _clamped(logits + torch.from_numpy(leases.bias[seat]))
        is_dropped |= np.isneginf(leases.bias[seat])
    if ints[draw.IS_PENALISED]:
        entries = leases.token_counts[seat].copy()
        np.add.at(entries, leases.tokens[seat, leases.lengths[seat] : position], 1)
        counts, values = torch.from_numpy(entries & draw.COUNT_MASK).double(), logits.double()
        values = torch.where(values > 0, values / floats[draw.REPETITION], values * floats[draw.REPETITION])
        values -= counts * floats[draw.FREQUENCY] + counts.sign() * floats[draw.PRESENCE]
        logits = torch.where(torch.from_numpy(entries & ~draw.IS_STOP != 0), _clamped(values), logits)
    if position < ints[draw.MIN_LENGTH]:
        is_dropped |= leases.token_counts[seat] & draw.IS_STOP != 0
    if (mask := batch.inputs.mask_rows[pick]) >= 0:
        is_dropped |= np.unpackbits(batch.masks[mask].view(np.uint8), count=len(raw), bitorder="little") == 0
    return logits.masked_fill(torch.from_numpy(is_dropped), -math.inf)


def _clamped(values: Tensor) -> Tensor:
    return values.clamp(-draw.LOGIT_LIMIT, draw.LOGIT_LIMIT).float()
