"""A stream with no engine behind it, for tests that play the core."""

import sys

from ninelives import Stream, Timings
from ninelives.actors.memory import Account, MemoryBudget
from ninelives.actors.turns import Turns


async def _accept(request):
    pass


def bare_stream(start, stop, tokenizer, queue_timeout_s=60.0, charge=None):
    return Stream(
        start,
        stop,
        tokenizer,
        queue_timeout_s,
        Turns(1),
        charge or Account(MemoryBudget(sys.maxsize), "").charge(),
        timings=lambda first: Timings(),
        validate=_accept,
        paused_s=lambda: 0.0,
        is_excused=lambda: False,
    )
