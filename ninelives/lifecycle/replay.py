"""Rebuilds a call's requests from its record, and refuses a record that the call cannot have made."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec

from ninelives.actors.threads import checkpoint
from ninelives.errors import OtherModel, record_mismatch
from ninelives.lifecycle.costs import CHAR_BYTES, TOKEN_BYTES, score_bytes
from ninelives.lifecycle.prompts import check_token_ids
from ninelives.lifecycle.record import (
    MAX_DELTA_TOKENS,
    RECORD_VERSION,
    DeltaRecord,
    RequestRecord,
)
from ninelives.lifecycle.request import Request
from ninelives.lifecycle.validation import ValidRequest
from ninelives.messages.steps import Score
from ninelives.text.clock import MAX_LOCAL_TIME_S
from ninelives.text.tokenizer import Tokenizer

_CHARS_PER_TOKEN = 8  # until the stream has measured the text


def check_origin(record: RequestRecord, fingerprint: str) -> None:
    if record.version != RECORD_VERSION:
        raise OtherModel(
            f"The record has version {record.version}, and this release reads {RECORD_VERSION}.", "record"
        )
    if record.fingerprint != fingerprint:
        raise OtherModel("The call was begun with another model, tokenizer or chat template.", "record")
    if not 0 <= (record.local_time_s or 0) <= MAX_LOCAL_TIME_S:
        raise record_mismatch(f"its time must be from 0 to {MAX_LOCAL_TIME_S} s")


def replaying_bytes(record: RequestRecord, first: ValidRequest) -> int:
    """About what the logs of the requests hold once the record has been replayed."""
    each_bytes = TOKEN_BYTES + _CHARS_PER_TOKEN * CHAR_BYTES + score_bytes(first.sampling.logprobs)
    return each_bytes * sum(1 + len(delta.token_ids) for delta in record.deltas)


def replay(
    record: RequestRecord, valids: Sequence[ValidRequest], tokenizer: Tokenizer, vocab_size: int
) -> list[Request]:
    """The requests, with no ids yet. It may run in a thread. Raises InvalidRequest."""
    if record.adapter != valids[0].adapter_digest:
        raise OtherModel("The call was begun with another adapter than this one has by that name.", "record")
    if record.media_fingerprint != valids[0].media_fingerprint:
        raise OtherModel("The call was begun with other settings for its images and videos.", "record")
    if len(record.seeds) != len(valids) or not all(0 <= seed < 2**64 for seed in record.seeds):
        raise record_mismatch(f"it needs a seed of 64 bits for each of {len(valids)} choices")
    requests = [
        Request(0, replace(valid, sampling=msgspec.structs.replace(valid.sampling, seed=seed)), tokenizer, 0)
        for valid, seed in zip(valids, record.seeds, strict=True)
    ]
    allowed = frozenset(valids[0].sampling.allowed_token_ids)
    unended = set(range(len(requests)))
    for delta in record.deltas:
        checkpoint()
        if delta.index not in unended:
            raise record_mismatch(f"choice {delta.index} does not exist, or goes on after its last delta")
        request = requests[delta.index]
        _check_delta(delta, request, vocab_size)
        if allowed and not allowed.issuperset(delta.token_ids):
            raise record_mismatch("it has a token outside allowed_token_ids")
        if not request.replay(delta):
            raise record_mismatch(f"choice {delta.index} does not end where its tokens do")
        if delta.is_last:
            unended.remove(delta.index)
    return requests


def _check_delta(delta: DeltaRecord, request: Request, vocab_size: int) -> None:
    valid, sampling = request.valid, request.valid.sampling
    size = max(len(delta.token_ids), len(delta.prompt_scores))
    if size > MAX_DELTA_TOKENS or not (size or delta.is_last):
        raise record_mismatch(f"a delta must have from 1 to {MAX_DELTA_TOKENS} tokens")
    check_token_ids(delta.token_ids, vocab_size, "record")
    if delta.cached_tokens > len(valid.prompt):
        raise record_mismatch("it has more cached tokens than the prompt has tokens")
    unscored = (0 if sampling.prompt_logprobs is None else len(valid.prompt) - 1) - len(request.prompt_scores)
    unscored -= len(delta.prompt_scores)
    if (
        len(delta.scores) != (0 if sampling.logprobs is None else len(delta.token_ids))
        or unscored < 0
        or (unscored and (delta.token_ids or delta.is_last))
    ):
        raise record_mismatch("its logprobs are not those that the call asks for")
    _check_scores(delta.scores, sampling.logprobs or 0, vocab_size)
    _check_scores(delta.prompt_scores, sampling.prompt_logprobs or 0, vocab_size)


def _check_scores(scores: Sequence[Score], alternatives: int, vocab_size: int) -> None:
    for score in scores:
        if not len(score.top_ids) == len(score.top_logprobs) <= alternatives:
            raise record_mismatch("its logprobs are not those that the call asks for")
        check_token_ids(score.top_ids, vocab_size, "record")
