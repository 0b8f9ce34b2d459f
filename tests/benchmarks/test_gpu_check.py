"""The logic of `make gpu-check`, on the CPU and with tiny sizes."""

import json
import os
import shutil
import time

import pytest

from benchmarks.gpu_check import __main__ as command
from benchmarks.gpu_check import models, supervise
from benchmarks.gpu_check.options import Options
from benchmarks.gpu_check.report import Finding, write_report
from benchmarks.gpu_check.timing import summarise
from benchmarks.gpu_check.watched import Step
from ninelives.config.files import read_model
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
    code, found = run("--kernels", "cpu", "faults", "transformers")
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
    report = (tmp_path / "report.md").read_text()
    assert "off by one" in report and "ARGS='--kernels cpu faults transformers'" in report


def test_a_stage_that_hangs_ends_on_time_and_names_what_it_left(tmp_path, monkeypatch):
    monkeypatch.setattr(supervise, "STAGE_MODULE", "tests.benchmarks.broken_stage")
    findings = []
    supervise.run_stage("graphs", Options(str(tmp_path), "cpu"), time.monotonic() + 2, findings.append)
    assert {finding.outcome for finding in findings} == {"unfinished"}
    assert [finding.check for finding in findings] in (["hanging", "late"], ["start"])


def test_the_table_sets_the_largest_steady_batch_against_the_bandwidth_and_transformers(tmp_path, tiny):
    steps = (
        [Step(9, 9, True, 1.0, 1.0, 1.0)] * 3
        + [Step(8, 70, False, 1.0, 1.0, 1.0)] * 9
        + [Step(4, 4, True, 0.01, 0.009, 0.0003)] * 9
    )
    timed = summarise(steps, read_model(tiny)[0])
    assert (timed["batch"], timed["tokens_per_s"], timed["idle_share"]) == (4, 400, 0.1)
    findings = [
        Finding("machine", "bandwidth", "passed", figures={"gb_per_s": 4 * timed["gb_per_s"]}),
        Finding("time-dense", "m", "passed", figures={"batches": [timed]}),
        Finding("transformers", "m", "passed", figures={"tokens_per_s": {"4": 160}}),
    ]
    assert "| m | 4 | 400 | 25% | 10.0% | 0.30 ms | 2.50x |" in write_report(findings, Options(str(tmp_path)))


@pytest.mark.parametrize(("name", "low", "high"), [(models.DENSE, 8.1, 8.3), (models.HYBRID, 3.4, 3.8)])
def test_a_lone_stream_reads_the_active_weights(tmp_path, name, low, high):
    """6.9 G or 2.4 G weights of one byte, and an output matrix of 0.62 G or 0.51 G of two."""
    spec, _ = read_model(models.write_config(name, Options(str(tmp_path))))
    assert low < models.step_bytes(spec, 1) / 1e9 < high


@pytest.mark.skipif(not QWEN_FILES.exists(), reason="the published configs are not here")
@pytest.mark.parametrize("name", [models.DENSE, models.HYBRID])
def test_the_shapes_are_the_published_ones(tmp_path, name):
    shutil.copy(QWEN_FILES / f"{name}.config.json", tmp_path / "config.json")
    ours, published = (
        read_model(models.write_config(name, Options(str(tmp_path))))[0],
        read_model(tmp_path)[0],
    )
    differing = {
        field for field in ours.__struct_fields__ if getattr(ours, field) != getattr(published, field)
    }
    assert differing <= {"quant", "extras", "mtp_layers"}  # the extras are the vision tower


@pytest.mark.slow
def test_the_stages_pass_on_the_cpu_kernels(run):
    stages = ("machine", "faults", "engines", "shapes-hybrid", "time-hybrid", "transformers")
    code, found = run("--kernels", "cpu", *stages)
    assert [one for one in found.values() if one["outcome"] != "passed"] == []
    assert code == 0
    assert "signal 11" in found["faults", "a standby goes on after an illegal access"]["figures"]["detail"]
    assert [one["batch"] for one in found["time-hybrid", models.HYBRID]["figures"]["batches"]] == [1, 2, 4]


@pytest.mark.slow
def test_the_graphs_stage_replays_steps_under_the_interpreter(run, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    code, found = run("graphs")
    assert code == 0
    assert found["graphs", "decoding and verifying as eager steps do"]["figures"]["replayed_steps"] > 0
