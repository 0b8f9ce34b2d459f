"""`python -m ninelives.gpu.worker KERNELS SOCKET HOST_PID`, as the host starts it."""

import sys

import msgspec

from ninelives.gpu.worker.loop import OpenDevice, run
from ninelives.specs.device import Backend


def warm_up() -> OpenDevice:
    from ninelives.gpu.worker import runner  # slow, so it happens under the heartbeat

    runner.warm_up(msgspec.convert(sys.argv[1], Backend))
    return runner.Runner


if __name__ == "__main__":
    run(warm_up)
