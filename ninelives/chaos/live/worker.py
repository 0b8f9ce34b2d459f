"""`python -m ninelives.chaos.live.worker PACE_S KERNELS SOCKET HOST_PID`: a worker that obeys marks."""

import resource
import sys
from functools import partial

import msgspec

from ninelives.gpu.worker.loop import OpenDevice, run
from ninelives.specs.device import Backend


def warm_up() -> OpenDevice:
    from ninelives import kernels  # slow, so it happens under the heartbeat
    from ninelives.chaos.live.runner import start_faulty

    kernels.warm_up(msgspec.convert(sys.argv[2], Backend))
    return partial(start_faulty, float(sys.argv[1]))


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a run crashes dozens of workers on purpose
    run(warm_up)
