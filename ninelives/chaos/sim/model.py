"""A language model made of hashes, and the oracle that runs it from the tokens alone.

A KV cell holds a hash of its whole prefix, and a token derives from every cell before it. So a page that
is reused early, shared wrongly or written twice changes the output. Tokens are bytes, and the ids above
them are marks that make a prompt poisonous.
"""

from collections.abc import Collection, Sequence
from enum import IntEnum

from ninelives.messages.grammar import Grammar

END_OF_TEXT = 0
BYTES = 256
VOCAB_SIZE = 272
NAN = -1  # no hash is negative
REJECTED = 13  # what a wrong draft leaves in its cell
CRASHING_GRAMMAR = "crash"


class Mark(IntEnum):
    CRASH = BYTES
    HANG = BYTES + 1
    KILL = BYTES + 2  # as the kernel's out-of-memory killer would
    CRASH_IN_DECODE = BYTES + 3  # passes as a prefill, so it crashes at a new position each time
    OUT_OF_MEMORY = BYTES + 4
    NON_FINITE = BYTES + 5
    RAISE_IN_SCHEDULER = BYTES + 6
    RAISE_IN_REQUEST = BYTES + 7
    ILLEGAL_EXTENSION = BYTES + 8
    CRASH_IN_GRAMMAR = BYTES + 9  # as it compiles, which may be while others run
    SLOW_GRAMMAR = BYTES + 10
    LARGE_GRAMMAR = BYTES + 11


def grammar_of(prompt: Sequence[int]) -> Grammar | None:
    """One request in five has a grammar, which takes a few steps to compile and allows everything."""
    if Mark.CRASH_IN_GRAMMAR in prompt:
        return Grammar(CRASHING_GRAMMAR)
    is_marked = Mark.SLOW_GRAMMAR in prompt or Mark.LARGE_GRAMMAR in prompt
    return Grammar("anything") if is_marked or sum(prompt) % 5 == 0 else None


def has_non_finite_drafts(seed: int) -> bool:
    return seed % 11 == 3


def next_cell(previous: int, token: int) -> int:
    if previous == NAN or token == Mark.NON_FINITE:
        return NAN
    return hash((previous, token)) & (2**60 - 1)


def cells_of(tokens: Sequence[int], root: int = 0) -> list[int]:
    """`root` stands for the weights."""
    cell = root
    return [cell := next_cell(cell, token) for token in tokens]


def pick(cells: Sequence[int], seed: int, banned: Collection[int]) -> int:
    token = hash((seed, *cells)) // 7 % BYTES
    while token in banned:
        token = (token + 1) % BYTES
    return token


def pooled(cells: Sequence[int], pair_start: int) -> float:
    """A whole number, which float32 holds exactly."""
    return float(hash((pair_start, *cells)) // 7 % 2**20)


def logprob_after(cell: int) -> float:
    return -(cell % 1000) / 100


def continuation(
    prompt: Sequence[int], seed: int, max_tokens: int, min_tokens: int, ends: Collection[int], root: int = 0
) -> list[int]:
    cells, output = cells_of(prompt, root), list[int]()
    while len(output) < max_tokens and not (output and output[-1] in ends):
        output.append(pick(cells, seed, ends if len(output) < min_tokens else ()))
        cells.append(next_cell(cells[-1], output[-1]))
    return output
