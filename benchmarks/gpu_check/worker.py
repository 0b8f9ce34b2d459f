"""`python -m benchmarks.gpu_check.worker FOLDER KERNELS SOCKET HOST_PID`: the watched worker."""

import sys
from functools import partial
from pathlib import Path

from ninelives.gpu.worker.loop import OpenDevice, run


def warm_up() -> OpenDevice:
    from benchmarks.gpu_check.watched import open_watched  # slow, so it happens under the heartbeat
    from ninelives.kernels import warm_up

    warm_up(sys.argv[2])
    return partial(open_watched, Path(sys.argv[1]))


if __name__ == "__main__":
    run(warm_up)
