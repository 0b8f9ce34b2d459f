"""Keyed sampling and scoring, one row at a time, as `draw` defines them."""

import math

import numpy as np
import torch
from torch import Tensor

from ninelives.kernels.draw import LOGIT_LIMIT, NO_TOKEN, NON_FINITE, SamplingRow, uniforms
from ninelives.messages.steps import Score


def sample(raw: Tensor, draw: SamplingRow) -> int:
    if not raw.isfinite().all():
        return NON_FINITE
    logits = _adjusted(raw, draw)
    tokens = (logits > -math.inf).nonzero()[:, 0]
    if not len(tokens):
        return NO_TOKEN
    if draw.temperature == 0:
        return int(logits.argmax())
    if 0 < draw.top_k < len(tokens):
        tokens = tokens[logits[tokens] >= logits.topk(draw.top_k).values[-1]]
    logits = logits[tokens].double()
    z = (logits - logits.max()) / draw.temperature
    keep = z >= (math.log(draw.min_p) if draw.min_p else -math.inf)
    if draw.top_p < 1:
        order = logits.argsort(descending=True)
        mass = z[order].softmax(0)
        keep &= logits >= logits[order][mass.cumsum(0) - mass < draw.top_p][-1]
    noise = -(-torch.from_numpy(uniforms(draw.key, tokens.numpy())).log()).log()
    return int(tokens[keep][(z + noise)[keep].argmax()])


def score(logits: Tensor, token: int, count: int) -> Score | None:
    if token < 0 or not logits.isfinite().all():
        return None
    logprobs = logits.log_softmax(0)
    top = logits.argsort(descending=True, stable=True)[:count] if count else torch.empty(0, dtype=torch.long)
    rank = 1 + int((logits > logits[token]).sum())
    return Score(float(logprobs[token]), rank, top.tolist(), logprobs[top].tolist())


def _adjusted(raw: Tensor, draw: SamplingRow) -> Tensor:
    logits = raw.clamp(-LOGIT_LIMIT, LOGIT_LIMIT)
    biased = torch.from_numpy(draw.bias_ids)
    logits[biased] = _held(logits[biased].double() + torch.from_numpy(draw.bias))
    seen, counts = torch.from_numpy(draw.seen_ids), torch.from_numpy(draw.seen_counts).double()
    values = logits[seen].double()
    values = torch.where(values > 0, values / draw.repetition, values * draw.repetition)
    logits[seen] = _held(values - (counts * draw.frequency + counts.sign() * draw.presence))
    # Dropping comes last here, since holding a value to the limit would undo it.
    if len(draw.allowed):
        logits[~torch.isin(torch.arange(len(raw)), torch.from_numpy(draw.allowed))] = -math.inf
    if draw.mask is not None:
        bits = np.unpackbits(draw.mask.view(np.uint8), count=len(raw), bitorder="little")
        logits[torch.from_numpy(bits == 0)] = -math.inf
    logits[torch.from_numpy(draw.banned)] = -math.inf
    return logits


def _held(values: Tensor) -> Tensor:
    return values.clamp(-LOGIT_LIMIT, LOGIT_LIMIT).float()
