"""The host's micro-benchmarks still run. Only their counts are judged here."""

import pytest

from benchmarks.host import actors, scaling, streams
from benchmarks.host.model import write_model
from ninelives.cli.limits import allow_many_sockets

pytestmark = pytest.mark.slow


async def test_every_step_that_is_timed_has_all_its_rows(tmp_path):
    cases = (actors.CASES[0], actors.Case("blocked", waiting=9, pages=14_400, blocked=130_000))
    figures = await actors.measure(write_model(tmp_path), tmp_path, 1, cases)  # which exits otherwise
    assert [figure.unit for figure in figures] == ["ms", "ms", "x"]


async def test_no_stream_from_the_paced_worker_loses_a_token(tmp_path):
    allow_many_sockets()
    figures = await streams.measure(write_model(tmp_path), tmp_path, 40)
    assert [figure.value for figure in figures if figure.name.endswith("lost")] == [0] * 4


async def test_every_call_that_is_scaled_up_is_answered(tmp_path):
    model = write_model(tmp_path)
    figures = await scaling.measure(model, tmp_path, model, dict.fromkeys(scaling.USUAL, 2), 1)  # or it exits
    assert len(figures) == 4 * 3 * 2
