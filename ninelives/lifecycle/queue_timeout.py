"""Ends a call that has waited too long for a core."""

import asyncio
from collections.abc import Callable, Sequence

from ninelives.errors import EngineBusy
from ninelives.lifecycle.request import Request
from ninelives.lifecycle.states import State

MIN_REQUEUED_S = 3600.0  # a short queue timeout must not end a stream that waits out a recovery
MAX_PAUSED_S = 3600.0  # so much time in pauses and updates does not count as time in the queue


class QueueTimeout:
    """It ends a call that never began, or that a priority has kept waiting ever since it was preempted."""

    def __init__(
        self,
        timeout_s: float,
        fail: Callable[[Sequence[Request], EngineBusy], None],
        paused_s: Callable[[], float],  # for how long, in all, the engine has been paused
        is_excused: Callable[[], bool],  # if it is true when the time is up, the wait starts again
    ) -> None:
        self._timeout_s = timeout_s
        self._fail = fail
        self._paused_s = paused_s
        self._is_excused = is_excused
        self._excused_s = 0.0
        self._requests: Sequence[Request] = ()
        self._timer: asyncio.TimerHandle | None = None

    def start(self, requests: Sequence[Request]) -> None:
        self._requests = requests
        self._check_in(self._timeout_s, self._timeout_s, None)

    def cancel(self) -> None:
        self._requests = ()
        if self._timer:
            self._timer.cancel()

    def _check_in(self, delay_s: float, waited_s: float, tokens: int | None) -> None:
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(delay_s, self._check, waited_s, tokens, self._paused_s())

    def _check(self, waited_s: float, tokens_before: int | None, paused_before_s: float) -> None:
        requests = self._requests
        tokens = sum(len(request.tokens) for request in requests)
        has_begun = any(request.admitted_at is not None for request in requests)
        is_running = any(request.state is State.RUNNING for request in requests)
        if (paused_s := self._paused_s() - paused_before_s) > 0 and self._excused_s < MAX_PAUSED_S:
            self._excused_s += (delay_s := max(paused_s, 1.0))
            self._check_in(delay_s, waited_s, tokens_before)
        elif self._is_excused():
            self._check_in(waited_s, waited_s, tokens_before)
        elif not has_begun or (tokens == tokens_before and not is_running):
            message = f"The request waited {waited_s:g} s in the queue; try again later."
            self._fail(requests, EngineBusy(message))
        else:
            delay_s = max(self._timeout_s, MIN_REQUEUED_S)
            self._check_in(delay_s, delay_s, tokens)
