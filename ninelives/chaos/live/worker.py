"""`python -m ninelives.chaos.live.worker PACE_S KERNELS SOCKET HOST_PID`: a worker that obeys marks."""

import resource
import signal
import sys
from functools import partial

import msgspec

from ninelives.chaos.live.scribble import scribble
from ninelives.gpu.worker.loop import OpenDevice, run
from ninelives.specs.device import Backend


def warm_up() -> OpenDevice:
    from ninelives import kernels  # slow, so it happens under the heartbeat
    from ninelives.chaos.live.runner import start_faulty

    kernels.warm_up(msgspec.convert(sys.argv[2], Backend))
    return partial(start_faulty, float(sys.argv[1]))


def run_wild(*_: object) -> None:
    scribble()
    signal.raise_signal(signal.SIGKILL)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a run crashes dozens of workers on purpose
    signal.signal(signal.SIGUSR1, run_wild)
    run(warm_up)
