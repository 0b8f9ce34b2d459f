"""What a larger job settles for each of its calls, so that a call comes out the same whenever it is made."""

from dataclasses import dataclass, replace

import msgspec

from ninelives.lifecycle.sampling import sample_seed
from ninelives.lifecycle.validation import ValidRequest


@dataclass(frozen=True, slots=True)
class Presets:
    seed: int | None = None  # from which an unseeded call's choices get theirs
    local_time_s: int | None = None  # for a chat's template
    group: int = 0  # the calls of one group get one call's share of the engine
    is_item: bool = False  # of a list, so the queue that it waits in may be its own

    def apply(self, valids: list[ValidRequest], *, is_seeded: bool) -> list[ValidRequest]:
        if self.seed is None:
            return valids
        return [
            replace(
                valid,
                group=self.group,
                sampling=valid.sampling
                if is_seeded
                else msgspec.structs.replace(valid.sampling, seed=sample_seed(self.seed, index)),
            )
            for index, valid in enumerate(valids)
        ]
