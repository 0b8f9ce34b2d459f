"""Each check of a live run can fail, alone, and the report shows it safely."""

import copy
import dataclasses
import re
from collections import Counter
from types import SimpleNamespace
from xml.etree import ElementTree

import msgspec
import pytest

from ninelives.chaos.live.catalogue import FAULT_CALL
from ninelives.chaos.live.charts import draw_timeline
from ninelives.chaos.live.client import Answer, Reply, difference
from ninelives.chaos.live.faults import KILLED, OUT_OF_MEMORY, FaultKind, check_incidents
from ninelives.chaos.live.fleet import MOVED
from ninelives.chaos.live.formats import FORMATS
from ninelives.chaos.live.judge import Judge
from ninelives.chaos.live.record import ABORTING_PAUSE, MIB, Fault, Options, Record, Sample
from ninelives.chaos.live.report import render
from ninelives.chaos.live.verdict import run_checks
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
        Options(model="tiny", duration_s=60, speculative_config="{}", servers=2, reasoning=True, admin=True),
        elapsed_s=61,
        samples=[Sample(second, 100 * second, 300 * MIB, 400 * MIB, True) for second in range(60)],
        faults=[Fault("SIGKILL", 10 * index, 10 * index + 2, hits=1) for index in range(3)],
        traffic=Counter({"calls finished": 50, "tokens compared": 2000, "admin checks": 4}),
        features=Counter({"with reasoning": 5}),
        served=Counter({"drafts verified": 90, "drafts accepted": 30, MOVED: 7}),
        formats=Counter(regex=5),
        open_files=[10, 10],
        finals=[status(), status()],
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
        (lambda record: record.features.clear(), "Reasoning is set apart"),
        (lambda record: record.served.pop(MOVED), "Calls move to another server"),
        (
            lambda record: record.add_violation("misfiled", "404"),
            "Stored responses are kept, private and deleted",
        ),
        (lambda record: record.add_violation("disobeyed", "a token came"), "Admin routes do as they say"),
        (lambda record: record.traffic.pop("admin checks"), "Admin routes do as they say"),
        (lambda record: record.add_violation("mishandled", "200"), "Bad and poison requests fail alone"),
        (lambda record: record.add_violation("unexplained", "core raised"), "Every incident was injected"),
        (lambda record: record.add_violation("broken", "it exited"), "The server lives through it"),
        (
            lambda record: record.samples.append(Sample(60, 6000, 300 * MIB, 400 * MIB, False)),
            "The server lives through it",
        ),
        (lambda record: record.finals.append(status(held=1)), "The pool ends whole"),
        (lambda record: record.finals.append(status(running=1)), "The pool ends whole"),
        (lambda record: record.finals.clear(), "The pool ends whole"),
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
        ({"reasoning": "hm"}, "character of reasoning 0"),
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


def fold(*frames):
    reply = Reply(200)
    for frame in frames:
        reply.add(frame)
    return reply


def test_a_streamed_response_reads_like_a_plain_one_and_may_skip_no_event():
    items = [
        {"content": [{"type": "reasoning_text", "text": "hm"}]},
        {"type": "function_call", "arguments": "{}"},
    ]
    whole = {"object": "response", "status": "completed", "output": items, "usage": {"output_tokens": 3}}
    events = [
        {"type": "response.reasoning_text.delta", "delta": "hm", "sequence_number": 0},
        {"type": "response.function_call_arguments.delta", "delta": "{}", "sequence_number": 1},
        {"type": "response.completed", "response": whole, "sequence_number": 2},
    ]
    assert fold(*events).answers == fold(whole).answers == {0: Answer([], "{}", [], ("stop", 3), "hm")}
    assert fold(*events).failure is None
    assert fold(events[0], events[2]).failure == "event 2 came in place of event 1"


def test_a_streamed_message_reads_like_a_plain_one():
    ending, usage = {"stop_reason": "tool_use", "stop_sequence": None}, {"usage": {"output_tokens": 3}}
    blocks = [{"type": "thinking", "thinking": "hm"}, {"type": "tool_use", "input": {"a": 1}}]
    deltas = [
        {"type": "thinking_delta", "thinking": "hm"},
        {"type": "input_json_delta", "partial_json": '{"a":1}'},
    ]
    streamed = fold(
        *({"type": "content_block_delta", "delta": delta} for delta in deltas),
        {"type": "message_delta", "delta": ending} | usage,
    )
    plain = fold({"type": "message", "content": blocks} | ending | usage)
    assert streamed.answers == plain.answers == {0: Answer([], '{"a": 1}', [], ("stop", 3), "hm")}


async def test_a_reply_is_held_to_the_answer_of_the_weights_that_it_names(monkeypatch):
    def answer(token, version):
        return fold({"weight_version": version, "choices": [{"index": 0, "token_ids": [token]}]})

    async def send(*_, **__):
        return right.pop()

    right, judge = [answer(1, "old"), answer(2, "new")], Judge(SimpleNamespace(session=None), good_record())
    monkeypatch.setattr("ninelives.chaos.live.judge.send", send)
    await judge.learn([FAULT_CALL, FAULT_CALL])
    for token, version, changed in [(1, "old", 0), (2, "new", 0), (1, "new", 1), (1, "other", 2)]:
        judge.compare(FAULT_CALL, answer(token, version))
        assert judge.record.violations["changed"] == changed
    assert "weight_version changed" in fold({"weight_version": "old"}, {"weight_version": "new"}).failure


def test_an_aborted_call_is_lost_unless_a_pause_that_aborts_is_under_way():
    judge = Judge(None, good_record())
    aborted = Reply(500, error={"code": 500, "message": "A pause of the engine aborted this request."})
    judge.record.faults.append(pause := Fault(ABORTING_PAUSE, 0))
    judge.require_success(FAULT_CALL, aborted)
    assert not judge.record.violations
    judge.require_success(FAULT_CALL, Reply(500, error={"code": 500, "message": "Something else."}))
    pause.ended_s = 0
    judge.require_success(FAULT_CALL, aborted)
    assert judge.record.violations == {"lost": 2}


def test_the_report_escapes_all_text_and_fetches_nothing():
    record = good_record()
    record.options = Options(model=HOSTILE, duration_s=60)
    record.faults.append(Fault(HOSTILE, 50, incidents=[Incident(HOSTILE, HOSTILE, [1])]))
    record.add_violation("changed", HOSTILE)
    page = render(record, run_checks(record))
    assert "&lt;script&gt;" in page
    assert "1 of 10 checks failed" in page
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
