"""A real worker that verifies every draft it may, however badly they do. Random weights draft badly."""

import runpy

from ninelives.gpu.worker.drafts.pace import Pace

ALWAYS_DRAFTING = (__name__,)


def count_all(pace, lease, kinds, least_chance):
    return len(list(kinds))


def always_draft(monkeypatch):
    monkeypatch.setattr(Pace, "count", count_all)


if __name__ == "__main__":
    Pace.count = count_all
    runpy.run_module("ninelives.gpu.worker", run_name="__main__")
