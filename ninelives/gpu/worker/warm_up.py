"""Launches every kernel that a step can need, so that none compiles while requests wait.

The steps are planned like real ones, but no row may reach even its first position. So they need no pages,
and nothing that they compute is kept.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ninelives.gpu.worker.dummy_run import DummyRun
from ninelives.gpu.worker.media import MediaInputs, SpanPart
from ninelives.gpu.worker.runner import Runner
from ninelives.gpu.worker.step import PromptScore
from ninelives.kernels.buffers import row_table, shape_of
from ninelives.messages.media import MediaSpan
from ninelives.messages.steps import Encode
from ninelives.specs.rounding import cdiv
from ninelives.specs.tuning import TUNED_ROWS, fewest_rows, tuned_rows
from ninelives.specs.vision import CHUNK_PATCHES, VisionSpec
from ninelives.specs.worker import WorkerSpec


def warm_up(runner: Runner) -> None:
    spec = runner.spec
    loaded = runner.loaded
    run = DummyRun(runner)
    slot = run.slots[0] if run.slots else -1
    with loaded.kernels.guard():
        for counts in _prefills(spec):
            for may_have_moved in {False, bool(spec.max_drafts)}:
                _launch(runner, counts, [0] * len(counts), slot, may_have_moved=may_have_moved)
        for drafts in _decodes(spec):
            _launch(runner, [1 + own for own in drafts], drafts, slot)
        if runner.media and spec.model.vision:
            _launch_pictures(runner, runner.media, spec.model.vision, slot)
        if spec.device.outlives:
            loaded.caches.page_labels([run.pages[0]])
            loaded.caches.page_labels(list(run.window_pages[:1]), in_window=True)
            loaded.caches.slot_labels([slot])


def _launch_pictures(runner: Runner, media: MediaInputs[Any], vision: VisionSpec, slot: int) -> None:
    """The tower, and then each prefill with two spans in it, and a step of nothing but one pad token."""
    spans, first = list(_spans(vision)), np.zeros(1, np.int32)
    for span in spans:
        media.encodings.advance(Encode(0, span, 1, 1.0, bytes(3 * span.height * span.width), math.inf))
    for counts in ([1], *_prefills(runner.spec)):
        parts = [SpanPart(spans[0], first, first + place) for place in range(min(sum(counts), 2))]
        for may_have_moved in {False, bool(runner.spec.max_drafts)}:
            _launch(runner, counts, [0] * len(counts), slot, may_have_moved=may_have_moved, parts=parts)
    media.clear()


def _spans(vision: VisionSpec) -> Iterator[MediaSpan]:
    """Yield, for each of TUNED_ROWS, a span with that many patches and one with that many tokens."""
    merged, size = vision.merge_size**2, vision.token_size
    counts = {cdiv(fewest_rows(tuned), patches) for tuned in TUNED_ROWS for patches in (1, merged)}
    for count in sorted(counts):
        if count <= min(vision.max_span_tokens, CHUNK_PATCHES[-1] // merged):
            height = math.isqrt(count)
            width = cdiv(count, height)
            yield MediaSpan(0, height * width, b"%d" % count, 1, height * size, width * size)


def _launch(
    runner: Runner,
    counts: Sequence[int],
    drafts: Sequence[int],
    slot: int,
    *,
    may_have_moved: bool = False,
    parts: Sequence[SpanPart] = (),
) -> None:
    """A row that may have moved has a reach past its planned end."""
    rows = [
        (0, count, own, -1 - count if may_have_moved else 0, 0, slot, 1 + own, -1)
        for count, own in zip(counts, drafts, strict=True)
    ]
    table, stepper = row_table(rows), runner.stepper
    own_shape = shape_of(table)._replace(is_decode=False) if parts else shape_of(table)
    for has_adapters in {False, bool(runner.spec.lora)}:
        batch = runner.loaded.buffers.fill(own_shape._replace(has_adapters=has_adapters), table)
        if runner.media and parts:
            batch = replace(batch, media=runner.media.media_rows(parts, own_shape.tokens))
        stepper.plan(batch)
        hidden = stepper.whole(batch)
        for scores in stepper.score_prompts(batch, hidden, [PromptScore(0, 0, 0)] * sum(counts)):
            scores.wait()


def _prefills(spec: WorkerSpec) -> Iterator[list[int]]:
    """Yield, for each of TUNED_ROWS, the token counts of prompts beside a row of one token."""
    most_rows = spec.device.max_rows
    most = min(spec.max_batch_tokens, most_rows * spec.max_length)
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
