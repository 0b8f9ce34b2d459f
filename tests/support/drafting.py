"""A real worker that verifies every draft it may, however badly they do. Random weights draft badly."""

import runpy

from ninelives.gpu.worker.runner import Runner

ALWAYS_DRAFTING = (__name__,)

if __name__ == "__main__":
    Runner.takes_every_draft = True
    runpy.run_module("ninelives.gpu.worker", run_name="__main__")
