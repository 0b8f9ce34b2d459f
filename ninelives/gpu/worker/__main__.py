"""`python -m ninelives.gpu.worker KERNELS SOCKET HOST_PID`, as the host starts it."""

import sys

import msgspec

from ninelives.gpu.worker.loop import OpenDevice, run
from ninelives.specs.device import Backend


def warm_up() -> OpenDevice:
    from ninelives import kernels  # slow, so it happens under the heartbeat
    from ninelives.gpu.worker.startup import start

    kernels.warm_up(msgspec.convert(sys.argv[1], Backend))
    return start


if __name__ == "__main__":
    run(warm_up)
