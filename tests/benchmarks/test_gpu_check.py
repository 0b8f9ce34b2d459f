"""The logic of `make gpu-check`, on the CPU and with tiny sizes."""

import json
import math
import os
import shutil
import time

import msgspec
import pytest

from benchmarks.gpu_check import __main__ as command
from benchmarks.gpu_check import models, report, stage, supervise
from benchmarks.gpu_check.determinism import require_same_bits
from benchmarks.gpu_check.idle import summarise
from benchmarks.gpu_check.options import Options, Skipped
from benchmarks.gpu_check.report import Finding, write_report
from benchmarks.gpu_check.server import Served, require_no_compiling
from benchmarks.gpu_check.speed import pauses
from benchmarks.gpu_check.tuning import summarise_choices
from benchmarks.gpu_check.watched import Step
from ninelives.config.files import read_model
from ninelives.specs.tuning import Candidate
from tests.support.published import QWEN_FILES


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(*arguments):
        code = command.main(["--folder", str(tmp_path), "--tiny", "--minutes", "60", *arguments])
        findings = json.loads((tmp_path / "report.json").read_text())
        return code, {(one["stage"], one["check"]): one for one in findings}

    for name in command.OFFLINE:  # so that they are restored
        monkeypatch.setenv(name, os.environ.get(name, "0"))
    return run


def test_no_failure_hides_a_later_check(run, tmp_path, monkeypatch):
    monkeypatch.setattr(supervise, "STAGE_MODULE", "tests.benchmarks.broken_stage")
    code, found = run("--kernels", "cpu", "faults", "tuning")
    assert code == 1
    assert [(check, one["outcome"]) for (_, check), one in found.items()] == [
        ("wrong", "failed"),
        ("absent", "skipped"),
        ("sticky", "failed"),
        ("fresh", "passed"),
        ("crashing", "failed"),
        ("sound", "passed"),
        ("start", "failed"),
    ]
    assert found["faults", "sound"]["figures"] == {"answer": 42}
    assert "Segmentation fault" in (tmp_path / "faults.log").read_text()
    text = (tmp_path / "report.md").read_text()
    assert "off by one" in text and "ARGS='--kernels cpu faults tuning'" in text


def test_a_stage_that_hangs_ends_on_time_and_names_what_it_left(tmp_path, monkeypatch):
    monkeypatch.setattr(supervise, "STAGE_MODULE", "tests.benchmarks.broken_stage")
    findings = []
    supervise.run_stage("graphs", Options(str(tmp_path), "cpu"), time.monotonic() + 2, findings.append)
    assert {finding.outcome for finding in findings} == {"unfinished"}
    assert [finding.check for finding in findings] in (["hanging", "late"], ["start"])


def test_the_table_sets_the_largest_steady_batch_against_the_bandwidth(tmp_path, tiny):
    steps = (
        [Step(9, 9, True, 1.0, 1.0, 1.0)] * 3
        + [Step(8, 70, False, 1.0, 1.0, 1.0)] * 9
        + [Step(4, 4, True, 0.01, 0.009, 0.0003)] * 9
    )
    timed = summarise(steps, read_model(tiny)[0])
    assert (timed["batch"], timed["step_ms"], timed["idle_share"]) == (4, 10, 0.1)
    findings = [
        Finding("machine", "bandwidth", "passed", figures={"gb_per_s": 4 * timed["gb_per_s"]}),
        Finding("idle", "m", "passed", figures={"batches": [timed]}),
    ]
    assert "| m | 4 | 10.00 ms | 25% | 10.0% | 0.30 ms |" in write_report(findings, Options(str(tmp_path)))


def test_the_table_of_speeds_keeps_what_was_measured_before_a_failure(tmp_path):
    findings = [
        Finding("machine", "bandwidth", "passed", figures={"gb_per_s": 100}),
        Finding("time-moe", report.START, "passed", figures={"model": "m"}),
        Finding("time-moe", report.ONE_STREAM, "passed", figures={"tokens_per_s": 1234.4, "gb_per_s": 80}),
        Finding("time-moe", report.PREFILL, "failed"),
        Finding("time-moe", report.KILL, "passed", figures={"pause_s": 0.5}),
        Finding("time-dense", report.START, "failed"),
        Finding("deterministic-cost", report.COST, "passed", figures={"one stream": 0.9}),
    ]
    text = write_report(findings, Options(str(tmp_path)))
    assert (
        "| m | 1,234 | 80% | - | - | 0.50 s |\n\nWith --deterministic, the speed is 90% for one stream."
        in text
    )


def test_a_pause_is_the_longest_silence_after_the_kill():
    streams = [[0, 5, 9, 10.5, 12.5, 13], [9.5, 13.5, 14], [9, 10.1, 13.1], [0, 9]]
    assert pauses(streams, killed_at=10) == {"streams": 3, "pause_s": 4, "median_pause_s": 3}


def test_one_bit_of_one_alternative_is_a_difference():
    expected = [("a", -1.0, {"b": -2.0})] * 2
    require_same_bits(list(expected), expected)
    with pytest.raises(AssertionError, match="token 1 is"):
        require_same_bits([expected[0], ("a", -1.0, {"b": math.nextafter(-2.0, 0)})], expected)


def test_a_kernel_that_was_compiled_while_serving_fails_the_stage(tmp_path):
    (log := tmp_path / "log").write_text("Started.\nThe kernel attend was compiled while serving.\n")
    with pytest.raises(AssertionError, match="The kernel attend"):
        require_no_compiling(log)


def test_a_tuned_plan_must_have_whole_choices():
    choice = msgspec.to_builtins(Candidate("matmul", "8x8", 16, "cuBLAS", time_ns=5))
    assert summarise_choices({"choices": [choice]}, True) == {"choices": 1, "kernels": ["cuBLAS"]}
    for plan, is_tuned in (({}, True), ({"choices": []}, True), ({"choices": [choice]}, False)):
        with pytest.raises(AssertionError):
            summarise_choices(plan, is_tuned)
    del choice["time_ns"]
    with pytest.raises(msgspec.ValidationError):
        summarise_choices({"choices": [choice]}, True)


def test_a_server_that_is_refused_says_why_and_is_not_started_again(tmp_path):
    served = Served("refused", models.DENSE, Options(str(tmp_path), "cpu", is_tiny=True), block_size=0)
    with pytest.raises(AssertionError, match="--block-size cannot be 0"):
        served.start()
    with pytest.raises(Skipped):
        served.stop()


def test_every_stage_has_checks(tmp_path):
    assert all(stage.find_checks(name, Options(str(tmp_path), "cpu")) for name in command.STAGES)


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        (models.DENSE_BF16, 15.0, 15.3),
        (models.DENSE, 8.1, 8.3),
        (models.HYBRID, 8.9, 9.2),
        (models.MOE, 3.4, 3.8),
    ],
)
def test_a_lone_stream_reads_the_active_weights(tmp_path, name, low, high):
    """6.9 G, 6.9 G or 2.4 G weights, and an output matrix of 0.62 G, 1.02 G or 0.51 G of two bytes."""
    spec, _ = read_model(models.write_config(name, Options(str(tmp_path))))
    assert low < models.step_bytes(spec, 1, 96) / 1e9 < high


@pytest.mark.skipif(not QWEN_FILES.exists(), reason="the published configs are not here")
@pytest.mark.parametrize("name", [models.DENSE, models.MOE])
def test_the_shapes_are_the_published_ones(tmp_path, name):
    shutil.copy(QWEN_FILES / f"{name.removesuffix('-FP8')}.config.json", tmp_path / "config.json")
    ours, published = (
        read_model(models.write_config(name, Options(str(tmp_path))))[0],
        read_model(tmp_path)[0],
    )
    differing = {
        field for field in ours.__struct_fields__ if getattr(ours, field) != getattr(published, field)
    }
    assert differing <= {"quant", "extras", "vision", "mtp_layers"}  # the extras are the tower's too


@pytest.mark.slow
def test_the_stages_pass_on_the_cpu_kernels(run):
    stages = ("machine", "faults", "engines", "shapes-moe", "idle")
    code, found = run("--kernels", "cpu", *stages)
    assert [one for one in found.values() if one["outcome"] != "passed"] == []
    assert code == 0
    assert "signal 11" in found["faults", "a standby goes on after an illegal access"]["figures"]["detail"]
    assert [one["batch"] for one in found["idle", models.DENSE]["figures"]["batches"]] == [1, 2, 4]


@pytest.mark.slow
def test_the_stages_that_serve_pass_on_the_cpu_kernels(run):
    code, found = run("--kernels", "cpu", "tuning", "time-moe", "deterministic-moe", "deterministic-cost")
    assert [one for one in found.values() if one["outcome"] != "passed"] == []
    assert code == 0
    assert found["time-moe", report.KILL]["figures"]["streams"] > 0
    assert found["deterministic-cost", report.COST]["figures"].keys() == {report.ONE_STREAM, report.FULL_LOAD}


@pytest.mark.slow
def test_the_graphs_stage_replays_steps_under_the_interpreter(run, interpreter):
    code, found = run("graphs")
    assert code == 0
    assert found["graphs", "decoding and verifying as eager steps do"]["figures"]["replayed_steps"] > 0
