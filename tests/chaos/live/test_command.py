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
from tests.support.adapters import ATTENTION, write_adapter
from tests.support.soak import write_soak_model
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.slow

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


def test_a_run_passes_on_a_quantised_hybrid_with_drafts_pictures_thinking_and_two_ranks(tmp_path):
    features = (
        "--tensor-parallel-size",
        2,
        "--slots",
        6,
        "--speculative-config",
        MTP,
        "--media",
        "video",
        "--reasoning",
    )
    patience = ("--step-timeout", 10, "--faults-per-minute", 1)
    with live(write_soak_model(tmp_path), "--duration", 20, *QUICK, *features, *patience) as process:
        output = process.stdout.read()
        assert process.wait() == 0, output
    assert all(f"ok    {start}" in output for start in ("Drafts are", "Pictures are", "Reasoning is"))


def test_a_server_that_changes_tokens_on_resume_fails_the_run(tiny, capsys, monkeypatch, request):
    monkeypatch.chdir(request.config.rootpath)
    arguments = make_parser().parse_args(["chaos", "live", str(tiny), "--duration", "4", *QUICK])
    assert chaos_live.run(arguments, ["tests.chaos.live.drifting"]) == 1
    assert "FAIL  No token changes" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -signal.SIGKILL)]
)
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
        (("--hostile", "--servers", "2"), "needs --tenants"),
        (("--duration", "nan"), "not a finite number"),
    ],
)
def test_what_cannot_run_is_refused_in_a_sentence(tmp_path, flags, complaint):
    with live(tmp_path, *flags) as process:
        output = process.communicate(timeout=120)[0]
    assert process.returncode != 0
    assert complaint in output.splitlines()[-1]
    assert "Traceback" not in output


def run_behind_a_router(model, *words):
    quick = (*QUICK, "--duration", 1, "--serve-args=--no-warm-spare")
    with live(model, *quick, *words) as process:
        family = family_once_faults_begin(process)
        output = process.stdout.read()
        assert process.wait() == 0, output
    assert all(map(is_gone, family))
    assert all(f"{name}, over in" in output for name in ("server killed", "server frozen", "rolling restart"))
    return output


def test_whole_servers_are_killed_drained_and_frozen_behind_a_router(tiny):
    assert "ok    Calls move to another server" in run_behind_a_router(tiny, "--servers", 2, "--tenants", 2)


def test_a_lone_server_behind_a_router_also_takes_every_admin_operation(tiny, tmp_path):
    adapter = write_adapter(tiny, tmp_path / "adapter", target_modules=ATTENTION)
    changes = ("--admin", "--adapters", adapter, "--new-weights", write_tiny(tmp_path / "trained", seed=1))
    output = run_behind_a_router(tiny, "--servers", 1, *changes)
    assert "ok    Admin routes do as they say" in output
    assert "kill during an update, over in" in output and "adapters swapped" in output
