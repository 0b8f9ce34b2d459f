"""A worker that never gets past its heartbeats."""

import signal

from ninelives.gpu.worker.loop import run

if __name__ == "__main__":
    run(signal.pause)
