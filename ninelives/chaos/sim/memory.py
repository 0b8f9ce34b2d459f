"""The pools of a fake device. They outlive its workers, and a worker scribbles on them as it dies."""

from collections.abc import Sequence
from random import Random

import numpy as np

from ninelives.chaos.sim import model
from ninelives.kernels.checksums import LABEL_OFFSET, POSITION_FACTOR, TOKEN_FACTOR, Labels, snapshot_label
from ninelives.specs.worker import WorkerSpec


class Memory:
    """A value is its own hash. The worker's real `Verifier` reads the checksums."""

    def __init__(self, spec: WorkerSpec) -> None:
        self.has_been_loaded = False
        self.cells = [model.NAN] * (spec.num_pages * spec.page_size)
        self.states = [model.NAN] * spec.num_slots
        # What no step has written since it was new or was scribbled on. Only the simulator's checks know.
        self.spoilt_cells, self.spoilt_slots = set(range(len(self.cells))), set(range(len(self.states)))
        self._page_size = spec.page_size
        self._cell_sums, self._slot_sums = [0] * len(self.cells), [0] * len(self.states)

    def store(self, address: int, value: int, token: int, position: int) -> None:
        self.cells[address] = value
        self._cell_sums[address] = value + token * TOKEN_FACTOR + position * POSITION_FACTOR + LABEL_OFFSET
        self.spoilt_cells.discard(address)

    def save(self, slot: int, state: int, position: int) -> None:
        self.states[slot], self._slot_sums[slot] = state, state + snapshot_label(position)
        self.spoilt_slots.discard(slot)

    def scribble(self, random: Random) -> None:
        """On values or on their checksums, with junk or with NaN."""
        share = random.choice([0.0, 0.0, 0.02, 0.2, 1.0])
        for values, sums, spoilt in (
            (self.cells, self._cell_sums, self.spoilt_cells),
            (self.states, self._slot_sums, self.spoilt_slots),
        ):
            for place in (place for place in range(len(values)) if random.random() < share):
                random.choice([values, values, sums])[place] = random.choice(
                    [model.NAN, random.getrandbits(60)]
                )
                spoilt.add(place)

    def page_labels(self, pages: Sequence[int]) -> list[Labels]:
        addresses = (page * self._page_size + cell for page in pages for cell in range(self._page_size))
        labels = [(self._cell_sums[at] - self.cells[at]) % 2**32 for at in addresses]
        return [np.array(labels, np.uint32).reshape(len(pages), -1)]

    def slot_labels(self, slots: Sequence[int]) -> list[Labels]:
        return [np.array([(self._slot_sums[at] - self.states[at]) % 2**32 for at in slots], np.uint32)]

    def zero(self, pages: Sequence[int], first_cell: int = 0) -> None:
        for page in pages:
            for address in range(page * self._page_size + first_cell, (page + 1) * self._page_size):
                self.cells[address] = 0
