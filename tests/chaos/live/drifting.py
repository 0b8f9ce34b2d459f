"""A server whose replacement workers forget the penalties, as a careless resume would.

It is its own worker module too: the host starts a worker with a pace as its first argument.
"""

import sys
from functools import partial

import msgspec

from ninelives.chaos.live import runner
from ninelives.gpu.worker.loop import run


class Forgetful(runner.FaultyRunner):
    def launch(self, plan):
        if plan.epoch > 1:
            plan = msgspec.structs.replace(plan, openings=[_without_penalties(one) for one in plan.openings])
        super().launch(plan)


def _without_penalties(opening):
    plain = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    return msgspec.structs.replace(opening, sampling=msgspec.structs.replace(opening.sampling, **plain))


if __name__ == "__main__":
    if sys.argv[1] == "0.0":
        runner.FaultyRunner = Forgetful
        run(lambda: partial(runner.start_faulty, 0))
    from ninelives.cli.chaos_server import main

    main("tests.chaos.live.drifting")
