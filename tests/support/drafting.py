"""A real worker that verifies every draft it may, however badly they do. Random weights draft badly."""

import runpy

from ninelives.gpu.worker.drafts.pace import Pace

ALWAYS_DRAFTING = (__name__,)


def choose_all(pace, rows, offers, head_share=0.0):
    return {row: len(list(kinds)) for row, kinds in offers.items()}


def always_draft(monkeypatch):
    monkeypatch.setattr(Pace, "choose", choose_all)
    monkeypatch.setattr(Pace, "has_room", lambda pace, rows: True)


if __name__ == "__main__":
    Pace.choose, Pace.has_room = choose_all, lambda pace, rows: True
    runpy.run_module("ninelives.gpu.worker", run_name="__main__")
