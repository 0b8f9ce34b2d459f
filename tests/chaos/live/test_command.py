"""`ninelives chaos live`, run for real on the tiny model."""

import re
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from ninelives.cli import chaos_live
from ninelives.cli.main import make_parser
from tests.faults.harness import is_gone
from tests.support.soak import write_soak_model
from tests.support.tiny_vision import write_tiny_vision

QUICK = ("--calls", "8", "--clients", "4", "--gap", "0.2", "--step-timeout", "3")
MTP = '{"method": "mtp", "num_speculative_tokens": 3}'


@contextmanager
def live(*words):
    command = [sys.executable, "-m", "ninelives", "chaos", "live", *map(str, words)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def family_once_faults_begin(process):
    assert any(line.startswith("Injecting") for line in process.stdout)
    family = psutil.Process(process.pid).children(recursive=True)
    assert len(family) >= 2
    return family


def test_a_short_run_passes_writes_its_report_and_leaves_nothing_behind(tiny, tmp_path):
    with live(tiny, "--duration", 10, "--report", tmp_path / "out.html", *QUICK) as process:
        family = family_once_faults_begin(process)
        output = process.stdout.read()
        assert process.wait() == 0, output
    assert all(map(is_gone, family))
    assert re.search(r" [1-9][0-9]* worker restarts", output)
    page = (tmp_path / "out.html").read_text()
    assert "Every check passed" in page
    assert "poison: " in page


@pytest.mark.slow
def test_a_run_passes_with_pictures_videos_and_broken_files(tmp_path):
    folder = write_tiny_vision(tmp_path, "qwen3_5")
    with live(folder, "--media", "video", "--duration", 10, *QUICK, "--calls", 10) as process:
        output = process.stdout.read()
        assert process.wait() == 0, output
    assert re.search(r"Pictures are encoded again.* [1-9][0-9]* spans", output)


@pytest.mark.slow
def test_a_run_passes_on_two_replicas_of_two_ranks(tiny):
    sizes = ("--tensor-parallel-size", 2, "--data-parallel-size", 2)
    with live(
        tiny, "--duration", 30, *QUICK, *sizes, "--step-timeout", 10, "--faults-per-minute", 1
    ) as process:
        family = family_once_faults_begin(process)
        output = process.stdout.read()
        assert process.wait() == 0, output
    assert len(family) >= 5
    assert all(map(is_gone, family))


@pytest.mark.slow
def test_a_run_passes_on_a_quantised_hybrid_with_drafts_and_two_ranks(tmp_path):
    features = ("--tensor-parallel-size", 2, "--slots", 6, "--speculative-config", MTP)
    patience = ("--step-timeout", 10, "--faults-per-minute", 1)
    with live(write_soak_model(tmp_path), "--duration", 20, *QUICK, *features, *patience) as process:
        output = process.stdout.read()
        assert process.wait() == 0, output
    assert "ok    Drafts are kept and rolled back" in output


@pytest.mark.slow
def test_a_server_that_changes_tokens_on_resume_fails_the_run(tiny, capsys, monkeypatch, request):
    monkeypatch.chdir(request.config.rootpath)
    arguments = make_parser().parse_args(["chaos", "live", str(tiny), "--duration", "4", *QUICK])
    assert chaos_live.run(arguments, ["tests.chaos.live.drifting"]) == 1
    assert "FAIL  No token changes" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)]
)
@pytest.mark.slow
def test_an_interrupted_run_leaves_nothing_behind(tiny, number, status):
    with live(tiny, *QUICK) as process:
        family = family_once_faults_begin(process)
        process.send_signal(number)
        assert "Traceback" not in process.communicate(timeout=60)[0]
        assert process.returncode == status
    due = time.monotonic() + 30
    while not all(map(is_gone, family)):
        assert time.monotonic() < due
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ((), "config.json"),
        (("--report", "/no/such/folder/out.html"), "Cannot write"),
        (("--duration", "nan"), "not a finite number"),
    ],
)
def test_what_cannot_run_is_refused_in_a_sentence(tmp_path, flags, complaint):
    with live(tmp_path, *flags) as process:
        output = process.communicate(timeout=120)[0]
    assert process.returncode != 0
    assert complaint in output.splitlines()[-1]
    assert "Traceback" not in output


@pytest.mark.slow
@pytest.mark.parametrize("servers", [1, 2])
def test_whole_servers_are_killed_drained_and_frozen_behind_a_router(tiny, tmp_path, servers):
    with live(
        tiny, "--servers", servers, "--duration", 1, "--report", tmp_path / "out.html", *QUICK
    ) as process:
        family = family_once_faults_begin(process)
        output = process.stdout.read()
        assert process.wait() == 0, output
    assert all(map(is_gone, family))
    assert re.search(r"from 1 killed, \d+ from 1 drained, \d+ from 1 frozen", output)
    assert "Every check passed" in (tmp_path / "out.html").read_text()
