"""The request record: with a call's own input, all that another engine needs to go on with the call.

It lists the deltas as they were read, so a replay gives the same deltas, cut in the same places.
"""

from typing import Annotated

import msgspec

from ninelives.config.fields import Natural
from ninelives.messages.steps import Score
from ninelives.messages.weights import MAX_NAME_CHARS

RECORD_VERSION = 1
MAX_DELTA_TOKENS = 128  # a reader that lags catches up in pieces, and lets the loop run between them


class DeltaRecord(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A delta, less all that its tokens give again."""

    index: Natural  # of the choice
    token_ids: tuple[int, ...] = ()
    is_last: bool = False
    cached_tokens: Natural = 0  # only in a choice's first delta
    scores: tuple[Score, ...] = ()
    prompt_scores: tuple[Score, ...] = ()


class RequestRecord(msgspec.Struct, frozen=True, kw_only=True):
    """Encode it as msgpack, since a logprob may be infinite. One that is decoded is untrusted input."""

    version: int = RECORD_VERSION
    fingerprint: str  # of the model, its tokenizer and its template
    seeds: tuple[Natural, ...]  # one for each choice
    deltas: tuple[DeltaRecord, ...] = ()
    weight_version: Annotated[str, msgspec.Meta(max_length=MAX_NAME_CHARS)] = ""  # as its results name it
    local_time_s: int | None = None  # of a chat: the server's clock as its template read it, from 1970
    files: tuple[bytes, ...] = ()  # what each distinct URL of a chat gave, so that none is fetched twice
    media_fingerprint: str = ""  # of the processor, if the call has media
    adapter: str = ""  # the digest of its LoRA adapter
