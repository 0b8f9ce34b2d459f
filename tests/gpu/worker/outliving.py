"""Two runners in one process, the second over what the first has left in its vaults."""

import os
import shutil
from contextlib import closing
from pathlib import Path

from ninelives.gpu.vault import VARIABLE, Vault, Vaults
from ninelives.gpu.worker.startup import start
from ninelives.messages.steps import Opening, Plan, Row, Sampling
from ninelives.specs.device import DeviceSpec
from tests.gpu.worker.driving import random_tokens, worker_spec

PAGE = 4
SAMPLING = Sampling(temperature=0, logprobs=0)


class Succession:
    """The first has computed 10 tokens in the pages 5, 2 and 7, with a snapshot after 8 in slot 1."""

    def __init__(self, folder, kernels):
        device = DeviceSpec(outlives=True, max_leases=4, max_rows=4)
        self.spec = worker_spec(folder, kernels, page_size=PAGE, num_pages=8, max_length=32, device=device)
        self.is_hybrid = bool(self.spec.num_slots)
        self.prompt = tuple(random_tokens(10))
        with closing(Vault()) as weights, closing(Vault()) as pools:
            self.first, self.loaded = self._start(Vaults(weights, pools))
            saves = ((8, 1),) if self.is_hybrid else ()
            self.expected = self.run(self.first, Row(1, 0, 10, (5, 2, 7), saves))
            shutil.rmtree(Path(folder))
            self.second, self.inherited = self._start(Vaults(weights, pools))

    def run(self, runner, row, tokens=None, snapshot=-1):
        opening = Opening(
            row.lease, tokens or self.prompt, 10, SAMPLING, 10, 0 if self.is_hybrid else -1, snapshot
        )
        return runner.execute(Plan(1, row.lease, [row.lease - 1], [opening], [row])).rows[0]

    def resume(self, lease=1, pages=(5, 2, 7), tokens=None, snapshot=1):
        """As far on as the model can: in the unfinished page, or at the snapshot."""
        start, snapshot = (8, snapshot) if self.is_hybrid else (9, -1)
        return self.run(self.second, Row(lease, start, 10, pages), tokens, snapshot)

    def _start(self, vaults):
        os.environ[VARIABLE] = " ".join(str(os.dup(one)) for one in vaults.descriptors)
        return start(self.spec, lambda done, total: None)


def check_succession(folder, kernels):
    both = Succession(folder, kernels)
    assert (both.loaded.memory, both.inherited.memory) == ("kept", "inherited")
    assert (both.inherited.canary, both.inherited.fingerprints) == (
        both.loaded.canary,
        both.loaded.fingerprints,
    )
    assert both.resume(1, pages=(2, 5, 7)).spoilt_from == 0
    assert both.resume(2, tokens=(*both.prompt[:6], 1, *both.prompt[7:])).spoilt_from == 6
    result = both.resume(3)
    assert result.tokens == both.expected.tokens
    assert abs(result.scores[0].logprob - both.expected.scores[0].logprob) < 1e-4
