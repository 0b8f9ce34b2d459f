"""The pools of a fake device. They outlive its workers, and a worker scribbles on them as it dies."""

from collections.abc import Sequence
from random import Random

import numpy as np

from ninelives.chaos.sim import model
from ninelives.kernels.checksums import LABEL_OFFSET, POSITION_FACTOR, TOKEN_FACTOR, Labels, snapshot_label
from ninelives.specs.worker import WorkerSpec


class Cells:
    """One pool of pages. A value is its own hash."""

    def __init__(self, num_pages: int, page_size: int) -> None:
        self.values = [model.NAN] * (num_pages * page_size)
        self.sums = [0] * len(self.values)
        # What no step has written since it was new or was scribbled on. Only the simulator's checks know.
        self.spoilt = set(range(len(self.values)))
        self._page_size = page_size

    def addresses(self, pages: Sequence[int]) -> list[int]:
        return [page * self._page_size + cell for page in pages for cell in range(self._page_size)]

    def store(self, address: int, value: int, token: int, position: int) -> None:
        self.values[address] = value
        self.sums[address] = value + token * TOKEN_FACTOR + position * POSITION_FACTOR + LABEL_OFFSET
        self.spoilt.discard(address)


class Memory:
    """The worker's real `Verifier` reads the checksums."""

    def __init__(self, spec: WorkerSpec) -> None:
        self.has_been_loaded = False
        self.cells = Cells(spec.num_pages, spec.page_size)
        self.window_cells = Cells(spec.num_window_pages, spec.page_size)
        self.states = [model.NAN] * spec.num_slots
        self.spoilt_slots = set(range(len(self.states)))
        self._slot_sums = [0] * len(self.states)

    def save(self, slot: int, state: int, position: int) -> None:
        self.states[slot], self._slot_sums[slot] = state, state + snapshot_label(position)
        self.spoilt_slots.discard(slot)

    def scribble(self, random: Random) -> None:
        """On values or on their checksums, with junk or with NaN."""
        for values, sums, spoilt in (
            *((cells.values, cells.sums, cells.spoilt) for cells in (self.cells, self.window_cells)),
            (self.states, self._slot_sums, self.spoilt_slots),
        ):
            share = random.choice([0.0, 0.0, 0.02, 0.2, 1.0])
            for place in (place for place in range(len(values)) if random.random() < share):
                random.choice([values, values, sums])[place] = random.choice(
                    [model.NAN, random.getrandbits(60)]
                )
                spoilt.add(place)

    def page_labels(self, pages: Sequence[int], *, in_window: bool = False) -> list[Labels]:
        cells = self.window_cells if in_window else self.cells
        labels = [(cells.sums[at] - cells.values[at]) % 2**32 for at in cells.addresses(pages)]
        return [np.array(labels, np.uint32).reshape(len(pages), -1)]

    def slot_labels(self, slots: Sequence[int]) -> list[Labels]:
        return [np.array([(self._slot_sums[at] - self.states[at]) % 2**32 for at in slots], np.uint32)]

    def zero(self, pages: Sequence[int], first_cell: int = 0, *, in_window: bool = False) -> None:
        cells = self.window_cells if in_window else self.cells
        for page in pages:
            for address in cells.addresses([page])[first_cell:]:
                cells.values[address] = 0
