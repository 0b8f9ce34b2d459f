"""The step budget under memory pressure: halved when a step runs out, and won back slowly."""

MIN_GROWTH_STEPS = 32
MAX_GROWTH_STEPS = 1 << 16


class StepTokenLimit:
    def __init__(self, step_tokens: int) -> None:
        self.step_tokens = step_tokens
        self._full = step_tokens
        self._growth_steps = MIN_GROWTH_STEPS  # useful steps before the budget doubles
        self._useful_steps = 0
        self._has_grown = False

    def shrink(self, failed_tokens: int) -> None:
        if self._has_grown:  # growing was a mistake, and each one costs a recompute
            self._growth_steps = min(2 * self._growth_steps, MAX_GROWTH_STEPS)
        self.step_tokens = max(1, min(self.step_tokens, failed_tokens) // 2)
        self._useful_steps, self._has_grown = 0, False

    def note_useful_step(self) -> None:
        self._useful_steps += 1
        if self.step_tokens < self._full and self._useful_steps >= self._growth_steps:
            self.step_tokens = min(2 * self.step_tokens, self._full)
            self._useful_steps, self._has_grown = 0, True
        elif self._useful_steps >= 2 * self._growth_steps:  # the full budget has held
            self._growth_steps, self._has_grown = MIN_GROWTH_STEPS, False
