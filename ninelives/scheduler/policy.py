"""What stays the same for the life of a scheduler."""

import msgspec

from ninelives.messages.scheduling import PrefillBudget
from ninelives.scheduler.encoder import EncoderPolicy

MAX_ADMISSIONS_PER_STEP = 64  # keeps a step's cost independent of the queue's length


class Policy(msgspec.Struct, frozen=True, kw_only=True):
    max_running: int
    max_steps_in_flight: int
    page_size: int
    by_priority: bool
    drafts: int = 0  # the most draft tokens in one row
    chunks_prompts: bool = True
    shares_pages: bool = True  # otherwise a request's pages are cached only for its own recovery
    prefill_budget: PrefillBudget | None = None  # for the steps that also decode
    encoder: EncoderPolicy = EncoderPolicy()
    replica: int = 0  # reported in each `Admission`
    keeps_rows_whole: bool = False  # an encoder's are never cut, so a step is stretched to hold its first
    adapter_slots: int = 0

    @property
    def max_admissions(self) -> int:
        """An encoder's requests last one step, so a few steps' admissions are all that ever run."""
        return max(MAX_ADMISSIONS_PER_STEP, self.max_running // 4 if self.keeps_rows_whole else 0)
