"""Each check of a live run can fail, alone, and the report shows it safely."""

import copy
import dataclasses
import re
from collections import Counter
from xml.etree import ElementTree

import msgspec
import pytest

from ninelives.chaos.live.charts import draw_timeline
from ninelives.chaos.live.client import Answer, Reply, difference
from ninelives.chaos.live.faults import KILLED, OUT_OF_MEMORY, FaultKind, check_incidents
from ninelives.chaos.live.formats import FORMATS
from ninelives.chaos.live.record import Fault, Options, Record, Sample
from ninelives.chaos.live.report import render
from ninelives.chaos.live.verdict import MIB, run_checks
from ninelives.messages.reports import Incident
from ninelives.observe.status import Status

HOSTILE = "<script>alert('&')</script>"


def status(held=0, running=0):
    pool = {"total": 40, "free": 30 - held, "cached": 10, "held": held, "draining": 0}
    counts = dict.fromkeys(
        ("worker_restarts", "core_restarts", "requests_resumed", "requests_quarantined"), 0
    )
    rest = {"state": "serving", "epoch": 4, "workers": [], "spares": [], "incidents": [], "pool": pool}
    rest |= {"slots": dict.fromkeys(("total", "free", "held", "cached"), 0), "replicas": []}
    rest |= {"model": "tiny", "unix_time": 0, "uptime_s": 61}
    rest |= {"tokens": dict.fromkeys(("prompt", "cached", "output"), 0)}
    return msgspec.convert(
        counts | rest | {"requests": {"preparing": 0, "queued": 0, "running": running}}, Status
    )


def good_record():
    return Record(
        Options(model="tiny", duration_s=60, speculative_config="{}"),
        elapsed_s=61,
        samples=[Sample(second, 100 * second, 300 * MIB, 400 * MIB, True) for second in range(60)],
        faults=[Fault("SIGKILL", 10 * index, 10 * index + 2, hits=1) for index in range(3)],
        traffic=Counter({"calls finished": 50, "tokens compared": 2000}),
        served=Counter({"drafts verified": 90, "drafts accepted": 30}),
        formats=Counter(regex=5),
        open_files=[10, 10],
        final=status(),
    )


def leak(record, name, bytes_a_second):
    record.samples = [
        dataclasses.replace(one, **{name: getattr(one, name) + one.at_s * bytes_a_second})
        for one in record.samples
    ]


@pytest.mark.parametrize(
    ("spoil", "promise"),
    [
        (lambda record: record.add_violation("lost", "503"), "No innocent request is lost"),
        (lambda record: record.traffic.pop("calls finished"), "No innocent request is lost"),
        (lambda record: record.add_violation("changed", "token 3"), "No token changes"),
        (lambda record: record.traffic.pop("tokens compared"), "No token changes"),
        (lambda record: record.add_violation("malformed", "{"), "Structured answers are valid"),
        (lambda record: record.formats.clear(), "Structured answers are valid"),
        (lambda record: record.served.pop("drafts accepted"), "Drafts are kept and rolled back"),
        (lambda record: record.served.update({"drafts accepted": 60}), "Drafts are kept and rolled back"),
        (lambda record: record.add_violation("mishandled", "200"), "Bad and poison requests fail alone"),
        (lambda record: record.add_violation("unexplained", "core raised"), "Every incident was injected"),
        (lambda record: record.add_violation("broken", "it exited"), "The server lives through it"),
        (
            lambda record: record.samples.append(Sample(60, 6000, 300 * MIB, 400 * MIB, False)),
            "The server lives through it",
        ),
        (lambda record: setattr(record, "final", status(held=1)), "The pool ends whole"),
        (lambda record: setattr(record, "final", status(running=1)), "The pool ends whole"),
        (lambda record: setattr(record, "final", None), "The pool ends whole"),
        (lambda record: leak(record, "host_bytes", MIB // 2), "Memory is flat"),
        (lambda record: leak(record, "worker_bytes", 2 * MIB), "Memory is flat"),
        (lambda record: setattr(record, "open_files", [10, 30]), "Memory is flat"),
        (lambda record: record.samples.clear(), "Memory is flat"),
        (lambda record: record.faults.pop(), "The fault rate is met"),
    ],
)
def test_each_broken_promise_fails_its_own_check(spoil, promise):
    record = good_record()
    assert all(check.holds for check in run_checks(record))
    spoil(record)
    assert [check.promise for check in run_checks(record) if not check.holds] == [promise]


@pytest.mark.parametrize(
    ("incidents", "violations"),
    [
        ([(KILLED, 1)], {}),
        ([], {"mishandled": 1}),
        ([(KILLED, 0)], {"unexplained": 1}),
        ([("core raised", 1)], {"unexplained": 1}),
        ([(KILLED, 1), (KILLED, 1)], {"unexplained": 1}),
    ],
)
def test_a_fault_must_lead_to_its_own_incidents_on_its_own_replica(incidents, violations):
    record, fault = good_record(), Fault("SIGKILL", 0, hits=1, targets=[(1, 0)])
    fault.incidents = [Incident(cause, "", [], replica=replica) for cause, replica in incidents]
    check_incidents(FaultKind("SIGKILL", None, (KILLED,), 1), fault, record)
    assert record.violations == violations


def test_a_shortage_must_show_unless_an_earlier_one_has_made_the_steps_small():
    record, kind = good_record(), FaultKind(OUT_OF_MEMORY, None, (OUT_OF_MEMORY,), 8)
    check_incidents(kind, Fault(OUT_OF_MEMORY, 0), record)
    record.faults.append(Fault(OUT_OF_MEMORY, 1, incidents=[Incident(OUT_OF_MEMORY, "", [])]))
    check_incidents(kind, Fault(OUT_OF_MEMORY, 2), record)
    assert record.violations == {"mishandled": 1}


CAT = '{"name": "Tom", "lives": 9, "moods": ["calm"], "indoors": true}'
RIGHT_AND_WRONG = {
    "JSON schema": (CAT, CAT.replace("9", "10")),
    "tool call": (CAT, CAT[:-1]),
    "regex": ("purr" * 10 + ".42", "purr" * 10 + ".42\n"),
    "grammar": ("1 + π + 22 = ?", "1 + π = ?"),
    "choice": ("the tide is in", "the tide is"),
}


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)
def test_each_format_tells_a_right_answer_from_a_near_miss(form):
    assert [form.accepts(text) for text in RIGHT_AND_WRONG[form.name]] == [True, False]


BASELINE = Reply(200, answers={0: Answer([1, 2, 3], "abc", [-0.1, -0.2, -0.3], ("length", None))})


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"tokens": [1, 2, 2, 3]}, "token 2"),
        ({"tokens": [1, 2]}, "token 2"),
        ({"tokens": [1, 2, 3, 4]}, "token 3"),
        ({"text": "aXc"}, "character 1"),
        ({"logprobs": [-0.1, -0.2, -0.3000001]}, "logprob 2"),
        ({"ending": None}, "ended with None"),
    ],
)
def test_any_departure_from_the_baseline_answer_is_named(change, complaint):
    assert difference(copy.deepcopy(BASELINE), BASELINE) is None
    assert complaint in difference(
        Reply(200, answers={0: dataclasses.replace(BASELINE.answers[0], **change)}), BASELINE
    )


def test_only_a_reply_that_was_cut_short_may_stop_early():
    def cut(*tokens):
        return Reply(200, answers={0: Answer(list(tokens))}, is_abandoned=True)

    assert difference(cut(1, 2), BASELINE) is None
    assert "token 1" in difference(cut(1, 3), BASELINE)
    assert "choices" in difference(Reply(200), BASELINE)


def test_the_report_escapes_all_text_and_fetches_nothing():
    record = good_record()
    record.options = Options(model=HOSTILE, duration_s=60)
    record.faults.append(Fault(HOSTILE, 50, incidents=[Incident(HOSTILE, HOSTILE, [1])]))
    record.add_violation("changed", HOSTILE)
    page = render(record, run_checks(record))
    assert "&lt;script&gt;" in page
    assert "1 of 9 checks failed" in page
    assert not any(word in page for word in ("<script", "src=", "@import"))
    assert set(re.findall(r'(?:href="|url\()(.)', page)) == {"#"}
    svg = ElementTree.fromstring(page[page.index("<svg") : page.index("</svg>") + len("</svg>")])
    assert "Tokens generated a second" in svg.itertext()


def test_the_timeline_shows_the_rates_the_faults_and_the_memory():
    record = good_record()
    record.faults.append(Fault("SIGSTOP", 50, pause_s=7))  # it never ended
    throughput, pauses, memory = draw_timeline(record).axes
    assert set(throughput.lines[0].get_ydata()) == {100}
    spans = [(0, 2), (10, 2), (20, 2), (50, 11)]
    assert [(band.get_x(), band.get_width()) for band in throughput.patches] == spans
    assert [bar.get_height() for bar in pauses.patches] == [0, 0, 0, 7]
    sizes = {line.get_label(): set(line.get_ydata()) for line in memory.lines}
    assert sizes == {"host": {300}, "largest worker": {400}}


def test_a_run_that_saw_nothing_still_has_a_report():
    record = Record(Options(model="tiny"))
    assert "checks failed" in render(record, run_checks(record))


def test_a_pause_is_split_among_the_faults_that_it_spans(monkeypatch):
    record = good_record()  # its faults last from 0 to 2, 10 to 12 and 20 to 22
    monkeypatch.setattr(record, "now_s", lambda: 23)
    record.record_pause(9)
    assert ([fault.pause_s for fault in record.faults], record.longest_pause_s) == ([0, 10, 3], 14)
