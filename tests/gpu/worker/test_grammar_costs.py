"""What the worker reports of grammars, and what it does about one that turns costly in mid-step."""

import threading
import time
import weakref
from types import SimpleNamespace

import pytest

from ninelives.gpu.worker import grammar_meter, masks
from ninelives.kernels.cpu.stream import Stream
from ninelives.kernels.cpu.target import AVX2
from ninelives.messages.steps import Opening, Plan, Row, RowResult
from tests.gpu.worker.driving import Host, Request
from tests.text.support import Host as TextHost


@pytest.fixture
def text(tiny):
    return TextHost(tiny)


def constrained(text, regex):
    valid = text.valid(structured_outputs={"regex": regex}, ignore_eos=True, seed=1)
    return Request(valid.prompt, valid.sampling)


def test_a_matcher_that_grows_is_told_from_one_that_does_not(tiny, text):
    runner = Host(tiny, vocabulary=text.spec.vocabulary).runner
    requests = [constrained(text, regex) for regex in ("[a-z]+", "(?s)[a-f]*e[a-f]{400}")]
    openings = [Opening(lease, (20,), 1, one.sampling, 1) for lease, one in enumerate(requests)]
    for at in range(300):
        rows = [
            Row(lease, at, at + 1, () if at else tuple(range(32 * lease, 32 * lease + 32)))
            for lease in (0, 1)
        ]
        result = runner.execute(Plan(0, at, [], [] if at else openings, rows))
        assert not any(row.fault for row in result.rows), (at, result)
    plain, growing = result.grammar_costs
    assert growing.size_bytes > max(4 * plain.size_bytes, 500_000)


def test_no_kernel_thread_frees_a_step_while_a_matcher_may_be_weighed():
    stream = Stream(SimpleNamespace(tiles=AVX2, int8_input_bits=8, run=lambda *_: None), 2, "float32")
    freed_by = []
    for _ in range(100):
        stream.push(0)
        stream.start()
        program = stream._started[1][0]
        weakref.finalize(program, lambda: freed_by.append(threading.current_thread().name))
        del program
        stream.finish()
        time.sleep(0.001)
    assert len(freed_by) >= 10
    assert "kernels" not in freed_by


@pytest.mark.parametrize(("grown", "charged"), [(1_000_000, 1_000_000), (50_000_000, 1_020_000)])
def test_a_quick_call_is_charged_for_a_table_that_doubles_but_not_for_far_more(monkeypatch, grown, charged):
    heap, clock = iter([0, 1_000_000, 0, grown]), iter([0, 0.001, 0, 0.00001])
    monkeypatch.setattr(grammar_meter, "_heap_bytes", heap.__next__)
    monkeypatch.setattr(grammar_meter, "time", SimpleNamespace(thread_time=clock.__next__))
    meter = grammar_meter.GrammarMeter()
    meter.run(list)
    meter.run(list)
    assert meter.report(0).size_bytes == 1_000_000 + charged


def test_a_grammar_that_uses_up_the_step_skips_only_its_own_rows(tiny, text, monkeypatch):
    host = Host(tiny, vocabulary=text.spec.vocabulary)
    first, second, other, alone = (constrained(text, regex) for regex in ("a+b+", "a+b+", "c+d+", "c+d+"))
    host.step([alone])
    monkeypatch.setattr(masks, "COSTLY_S", 0.0)
    monkeypatch.setattr(masks, "MAX_GRAMMAR_S", 1e-9)
    results = host.step([first, second, other])
    assert [bool(result.tokens) for result in results] == [True, False, True]
    assert results[1] == RowResult(fault="mask skipped")
    assert other.output == alone.output


@pytest.mark.parametrize(("budget_s", "agreed"), [(1e-9, []), (9.0, [0])])
def test_a_rank_skips_what_its_peers_do_whatever_its_own_clock_says(
    tiny, text, monkeypatch, budget_s, agreed
):
    host = Host(tiny, vocabulary=text.spec.vocabulary)
    monkeypatch.setattr(masks, "COSTLY_S", 0.0)
    monkeypatch.setattr(masks, "MAX_GRAMMAR_S", budget_s)
    host.runner.agree = lambda number, own: agreed
    results = host.step([constrained(text, "a+b+") for _ in range(2)])
    assert [row for row, result in enumerate(results) if not result.tokens] == agreed
