"""Carries out a probe's tasks."""

from functools import cached_property
from typing import Any

import torch

from ninelives.kernels import card, open_chosen
from ninelives.kernels.interface import Kernels
from ninelives.selfcheck import tasks
from ninelives.selfcheck.checks import check
from ninelives.selfcheck.profile import Meter, Rehearsal
from ninelives.selfcheck.shapes import reference
from ninelives.specs.device import is_on_cuda
from ninelives.specs.worker import WorkerSpec

CARD_THREADS = 4  # a card is checked with more rows


class Prober:
    def __init__(self, spec: WorkerSpec, cards: int) -> None:
        self._spec = spec
        self._cards = cards
        self._reference = reference()
        # The checks are small, and threads that spin for each other take minutes on a busy machine.
        torch.set_num_threads(min(torch.get_num_threads(), CARD_THREADS if is_on_cuda(spec.kernels) else 1))
        self._kernels: Kernels[Any] | None = None
        self._meter: Meter | None = None
        self._free_bytes = 2**62

    def run(self, task: tasks.Task) -> list[int]:
        match task:
            case tasks.START:
                pass
            case tasks.OPEN:
                self._kernels = open_chosen(self._spec)
            case tasks.MEMORY:
                # The first card comes last, and so is left the current one.
                sizes = [card.free_and_total(index) for index in reversed(range(self._cards))]
                self._meter, self._free_bytes = card.Meter(), sizes[-1][0]
                return [min(both) for both in zip(*sizes, strict=True)]
            case tasks.PROFILE:
                return [self._rehearsal.reserved_bytes()]
            case int():
                self._rehearsal.capture(task)
            case _:
                check(task, self._spec, self._kernels or open_chosen(self._spec), self._reference)
        return []

    @cached_property
    def _rehearsal(self) -> Rehearsal:
        self._kernels = None  # what the checks left on the card is no part of a worker
        return Rehearsal(self._spec, self._meter, self._free_bytes)
