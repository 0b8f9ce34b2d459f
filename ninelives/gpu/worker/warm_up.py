"""Launches every kernel that a step can need, so that none compiles while requests wait.

The steps are planned like real ones, but no row may reach even its first position. So they need no pages,
and nothing that they compute is kept.
"""

from collections.abc import Iterator, Sequence

from ninelives.gpu.worker.dummy_run import DummyRun
from ninelives.gpu.worker.runner import Runner
from ninelives.gpu.worker.step import PromptScore
from ninelives.kernels.buffers import row_table, shape_of
from ninelives.specs.tuning import TUNED_ROWS, fewest_rows, tuned_rows
from ninelives.specs.worker import WorkerSpec


def warm_up(runner: Runner) -> None:
    spec, loaded, run = runner.spec, runner.loaded, DummyRun(runner)
    slot = run.slots[0] if run.slots else -1
    with loaded.kernels.guard():
        for counts in _prefills(spec):
            for may_have_moved in {False, bool(spec.max_drafts)}:
                _launch(runner, counts, [0] * len(counts), slot, may_have_moved=may_have_moved)
        for drafts in _decodes(spec):
            _launch(runner, [1 + own for own in drafts], drafts, slot)
        if spec.device.outlives:
            loaded.caches.page_labels([run.pages[0]])
            loaded.caches.page_labels(list(run.window_pages[:1]), in_window=True)
            loaded.caches.slot_labels([slot])


def _launch(
    runner: Runner, counts: Sequence[int], drafts: Sequence[int], slot: int, *, may_have_moved: bool = False
) -> None:
    """A row that may have moved has a reach past its planned end."""
    rows = [
        (0, count, own, -1 - count if may_have_moved else 0, 0, slot, 1 + own, -1)
        for count, own in zip(counts, drafts, strict=True)
    ]
    table, stepper = row_table(rows), runner.stepper
    for has_adapters in {False, bool(runner.spec.lora)}:
        shape = shape_of(table)._replace(has_adapters=has_adapters)
        stepper.plan(batch := runner.loaded.buffers.fill(shape, table))
        hidden = stepper.whole(batch)
        for scores in stepper.score_prompts(batch, hidden, [PromptScore(0, 0, 0)] * sum(counts)):
            scores.wait()


def _prefills(spec: WorkerSpec) -> Iterator[list[int]]:
    """For each of TUNED_ROWS, prompts beside a row of one token."""
    most_rows = spec.device.max_rows
    most = min(spec.max_step_tokens, most_rows * spec.max_length)
    for tuned in TUNED_ROWS[1:]:
        if fewest_rows(tuned) <= most:
            whole, rest = divmod(min(fewest_rows(tuned), most), spec.max_length)
            counts = [*[spec.max_length] * whole, *[rest] * (rest > 0)]
            yield counts + [1] * (len(counts) < most_rows and sum(counts) < most)


def _decodes(spec: WorkerSpec) -> list[list[int]]:
    """The drafts of each row, for one step of every kind that differs in its kernels."""
    steps: dict[tuple[int, int, int], list[int]] = {}
    for rows in range(1, spec.device.max_rows + 1):
        for most in range(min(spec.max_drafts, spec.max_step_tokens - rows) + 1):
            least = rows + most
            for tokens in (least, *map(fewest_rows, TUNED_ROWS)):
                if least <= tokens <= min(rows * (1 + most), spec.max_step_tokens):
                    kind = (tuned_rows(rows), tuned_rows(tokens), most)
                    if kind not in steps:
                        steps[kind] = [min(max(tokens - rows - row * most, 0), most) for row in range(rows)]
    return list(steps.values())
