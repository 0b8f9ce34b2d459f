"""A step: what a worker is asked to compute, and its answer."""

from typing import Literal

from ninelives.messages.adapters import AdapterPiece
from ninelives.messages.base import CoreMessage, Record
from ninelives.messages.grammar import Grammar
from ninelives.messages.media import MediaSpan

# "draft failed" is a row with drafts that was not finite. A draft may be the cause, and drafts must change
# nothing, so the request is computed again without them.
# "mask skipped" is a row whose grammar had used up the step's time in other rows. It too is computed again.
# "cache spoilt" is a first row whose cached prefix has failed its checksums. It too is computed again.
# The scheduler itself gives the last two, for a grammar that has passed a limit.
Fault = Literal[
    "non-finite logits", "no token to pick", "grammar failed", "draft failed", "mask skipped",
    "cache spoilt", "grammar too slow", "grammar too large",
]  # fmt: skip


class Sampling(Record, frozen=True):
    """How to pick tokens. Every value was validated, and a token can always be picked."""

    seed: int = 0  # in [0, 2**64)
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off; otherwise below the vocabulary's size
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # counts prompt and output
    presence_penalty: float = 0.0  # counts output
    frequency_penalty: float = 0.0  # counts output
    logit_bias: tuple[tuple[int, float], ...] = ()
    allowed_token_ids: tuple[int, ...] = ()  # empty allows all
    stop_token_ids: tuple[int, ...] = ()  # never picked before `min_tokens` tokens are out
    min_tokens: int = 0
    logprobs: int | None = None  # how many alternatives to report for each output token
    prompt_logprobs: int | None = None  # the same for each prompt token
    grammar: Grammar | None = None


class Score(Record, frozen=True):
    """The model's opinion of one position, in the terms of `--logprobs-mode`."""

    logprob: float  # of the token that stands there
    rank: int  # of that token; the likeliest has rank 1
    top_ids: list[int]  # likeliest first
    top_logprobs: list[float]


class Opening(Record, frozen=True):
    """All that a worker must know of a lease. It comes once, in the plan of the lease's first row."""

    lease: int
    tokens: tuple[int, ...]  # the log so far
    prompt_length: int
    sampling: Sampling
    score_from: int  # the first prompt position that still needs a score; `prompt_length` for none
    slot: int = -1  # holds the lease's live recurrent state; -1 for a model with none
    # A slot with the state after exactly the first row's `start` tokens, copied into `slot` before that row.
    # -1 zeroes `slot`, and the row starts at 0. All of a plan's copies read before any slot is written.
    snapshot: int = -1
    max_length: int = 2**31  # of the log
    media: tuple[MediaSpan, ...] = ()  # see `PromptKey.scoped_media`; those of its hit still move positions
    pair_start: int = 0  # where an encoder's second text begins, if that has a token type of its own
    adapter: str = ""  # the digest of one that a slot holds whole, for as long as the lease has rows


class Row(Record, frozen=True, omit_defaults=True):
    """Compute the positions `start` to `end` of a lease, `end` excluded.

    A lease's first row starts after its cached prefix, and each later one where the last ended. A row that
    reaches the end of the log samples a token. The device appends that token to its own copy of the log,
    so the next row can be planned before the host has seen it. Once the log has ended, at a stop token or
    at its greatest length, a row gives nothing.

    The host plans as if every draft in flight were rejected. Each one that was accepted moves the row on by
    a position, and only the device knows by how many.

    A row may have no tokens while its lease has spans left. It then stands for that lease's `Encode`s.
    """

    lease: int
    start: int
    end: int
    new_pages: tuple[int, ...]  # extends the lease's page table; the first row's include the cached ones
    # (position, slot) pairs, rising, with start < position <= reach. The slot gets the state after `position`
    # tokens, from this row or from whichever later one gets that far.
    saves: tuple[tuple[int, int], ...] = ()
    slack: int = 0  # the most that the row can have moved on
    drafts: int = 0  # the most that may be verified after its token
    # For the layers with a window, if they have a pool of their own: a page beside each of the last of
    # `new_pages`. Only a first row has fewer, as it leaves out those before its window. The worker is never
    # told that a page has left the window, since no later row reads it.
    window_pages: tuple[int, ...] = ()

    @property
    def reach(self) -> int:
        """No position from here on is written."""
        return self.end + self.slack + self.drafts


class CompileGrammar(Record, frozen=True):
    """Have a lease's grammar ready before it opens, so that no step waits for it."""

    lease: int
    grammar: Grammar
    output: tuple[int, ...]  # the log after the prompt


class Encode(Record, frozen=True):
    """Go on with one span's encoding. Later plans' rows may read it once it is finished."""

    lease: int
    span: MediaSpan
    work: int  # what this part counts for in the step's budget, in tokens
    until: float  # the share of the span that is encoded after it; 1 finishes it
    pixels: bytes = b""  # only with its first part
    piece_flops: float = 0.0  # see `Tower.encode`


class Plan(CoreMessage, frozen=True):
    """One step. The first plan of a new epoch makes the worker forget every lease and every encoding."""

    step: int
    closings: list[int]  # leases to forget first; unknown ones are legal
    openings: list[Opening]
    rows: list[Row]
    grammars: tuple[CompileGrammar, ...] = ()
    evictions: tuple[bytes, ...] = ()  # encodings to forget first, finished or not
    encodes: tuple[Encode, ...] = ()
    adapter_pieces: tuple[AdapterPiece, ...] = ()  # a plan that has one may have no rows

    @property
    def tokens(self) -> int:
        """What it takes of the step's budget."""
        rows = sum(row.end - row.start + row.drafts for row in self.rows)
        return rows + sum(encode.work for encode in self.encodes)


class RowResult(Record, frozen=True, omit_defaults=True):
    tokens: tuple[int, ...] = ()  # if the row reached the end of the log: the accepted drafts, then one more
    scores: tuple[Score, ...] = ()  # of the tokens, if asked for
    prompt_scores: list[Score] | None = None  # of the wanted positions in (start, end]
    fault: Fault | None = None  # the lease's later rows repeat it
    drafted: int = 0  # how many drafts were verified
    spoilt_from: int | None = None  # the first position that failed; for a snapshot, the row's start
    # A pooling model's output, in float32. It comes with the token 0, which ends the log as usual.
    pooled: bytes = b""


class GrammarCost(Record, frozen=True):
    lease: int
    mask_s: float  # processor time since the last report
    slowest_s: float  # of any one token in that
    size_bytes: int  # that its matchers hold


class StepResult(CoreMessage, frozen=True):
    step: int
    rows: list[RowResult]  # in the plan's order
    compiled: tuple[int, ...] = ()  # the leases whose `CompileGrammar` has finished since the last result
    elapsed_s: float = 0.0  # for which it had the device to itself
    grammar_costs: tuple[GrammarCost, ...] = ()


class OutOfMemory(CoreMessage, frozen=True):
    """A step ran out of memory. The worker lives, and ignores the rest of the epoch."""
