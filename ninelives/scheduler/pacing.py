"""Shares out the device's time, so that a heavy holder cannot slow a light one to a crawl.

A stream gets one token a step, however long the step takes. Beside a call of 128 choices or a long prompt,
that can be a fiftieth of its speed. So among k holders, a light one is owed a k-th of the speed that it has
without the heavy ones, and when it falls behind, they sit out until it has caught up. Where a large step
costs little more than a small one, as on a GPU, that seldom happens. A heavy holder is owed half a k-th of
the device's time, so it sits out no longer than that takes, even if newcomers keep the light ones behind.
"""

import math
from collections.abc import Collection, Hashable, Mapping

MARGIN = 0.75  # a light holder's tokens take at most this part of what an even share would allow
DECAY = 0.995  # of a light step's time, at each heavy one, so that it is measured again now and then
RISE = 1.001  # of the fastest light step, at each further one
MAX_SLOWING = 1.5  # a light step that is slower than the fastest by more has other causes too
MAX_LAG_S = 4.0
SHORT_STEP_S = 0.1  # a step of that length is efficient on any device
SHORT_FOR_S = 10.0
MIN_STEP_TOKENS = 32


class Pacer:
    def __init__(self) -> None:
        self.held: dict[Hashable, float] = {}  # until when each sits out, also if it leaves and comes back
        self._now_s = 0.0  # the sum of the steps' times
        self._step_s: dict[int, float] = {}  # of the last step with no heavy holder, by log2 of its size
        self._fastest_s: dict[int, float] = {}  # likewise, of the recent ones
        self._lag_s = 0.0
        self._short_step = 0, 0.0  # its tokens, and until when steps are kept to that

    def record(
        self, elapsed_s: float, tokens: Mapping[Hashable, int], streams: Collection[Hashable], holders: int
    ) -> None:
        """Take in a step: each holder's tokens, those that wait for a token, and how many there are."""
        self._now_s += elapsed_s
        self.held = {holder: until for holder, until in self.held.items() if until > self._now_s}
        if not streams:
            return
        least, most = min(map(tokens.__getitem__, streams)), max(tokens.values())
        limit = max(2 * least, math.sqrt(least * most))
        size = sum(count for count in tokens.values() if count <= limit).bit_length()
        if most > limit:
            pause_s = 2 * max(holders, 2) * elapsed_s / sum(tokens.values())  # for each token
            for holder, count in tokens.items():
                if count > limit:
                    self.held[holder] = self.held.get(holder, self._now_s) + pause_s * count
            if elapsed_s > SHORT_STEP_S / 2:
                fitting = int(sum(tokens.values()) * SHORT_STEP_S / elapsed_s)
                self._short_step = max(fitting, MIN_STEP_TOKENS), self._now_s + SHORT_FOR_S
            self._step_s[size] = DECAY * self._step_s.get(size, 0.0)
        else:
            # A heavy holder's calls also slow the light steps, where the host works on the same cores.
            self._fastest_s[size] = min(elapsed_s, RISE * self._fastest_s.get(size, elapsed_s))
            self._step_s[size] = max(self._fastest_s[size], elapsed_s / MAX_SLOWING)
        allowed_s = MARGIN * max(holders, 2) * self._step_s[size]
        # Two steps are in flight, so a hold ends a step late. What that step repays is kept.
        self._lag_s = min(max(self._lag_s + elapsed_s - allowed_s, -2 * allowed_s), MAX_LAG_S)
        if self._lag_s <= 0:
            self.held.clear()

    def step_tokens(self, most: int) -> int:
        """Steps stay short for a while after a light holder was held up, since its next call may come."""
        tokens, until = self._short_step
        return min(tokens, most) if self._now_s < until else most

    def release(self) -> None:
        """No light holder is left to run."""
        self.held.clear()
        self._lag_s = 0.0
