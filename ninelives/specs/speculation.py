"""How drafts are made, with nothing left to decide."""

from typing import Literal

import msgspec


class Speculation(msgspec.Struct, frozen=True, kw_only=True):
    method: Literal["mtp", "ngram"]
    drafts: int  # the most in one row
    shortest_match: int = 1  # of an n-gram, in tokens
    longest_match: int = 1
