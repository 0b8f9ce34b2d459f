"""The step budget under memory pressure: halved when a step runs out, and won back slowly."""

FIRST_PATIENCE = 32
MAX_PATIENCE = 1 << 16


class Throttle:
    def __init__(self, step_tokens: int) -> None:
        self.step_tokens = step_tokens
        self._full = step_tokens
        self._patience = FIRST_PATIENCE  # useful steps before the budget doubles
        self._useful_steps = 0
        self._has_grown = False

    def shrink(self, failed_tokens: int) -> None:
        if self._has_grown:  # growing was a mistake, and each one costs a recompute
            self._patience = min(2 * self._patience, MAX_PATIENCE)
        self.step_tokens = max(1, min(self.step_tokens, failed_tokens) // 2)
        self._useful_steps, self._has_grown = 0, False

    def note_useful_step(self) -> None:
        self._useful_steps += 1
        if self.step_tokens < self._full and self._useful_steps >= self._patience:
            self.step_tokens = min(2 * self.step_tokens, self._full)
            self._useful_steps, self._has_grown = 0, True
        elif self._useful_steps >= 2 * self._patience:  # the full budget has held, so the shortage is over
            self._patience, self._has_grown = FIRST_PATIENCE, False
