import os
import subprocess
import sys

import pytest

from ninelives.chaos.sim.ledger import BRANCHES
from ninelives.cli import chaos_sim
from ninelives.cli.main import make_parser
from ninelives.lifecycle.supervisor import RequestSupervisor


def sim(*flags, **variables):
    command = [sys.executable, "-m", "ninelives", "chaos", "sim", *flags]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, timeout=600)


def run_in_process(*flags):
    arguments = make_parser().parse_args(["chaos", "sim", *flags])
    return arguments.run(arguments)


@pytest.mark.slow
def test_three_hundred_seeds_pass_and_reach_every_branch():
    run = sim("--seeds", "300")
    assert run.returncode == 0, run.stdout
    *counts, summary = run.stdout.splitlines()
    assert [line.split(maxsplit=1)[1] for line in counts] == list(BRANCHES)
    requests, steps = (int(summary.split(f" {word}")[0].split()[-1]) for word in ("requests", "steps"))
    assert requests >= 20
    assert steps >= 200


@pytest.mark.slow
def test_a_seed_replays_exactly_in_another_process():
    first, second = (sim("--seed", "7", PYTHONHASHSEED=salt) for salt in "12")
    assert first.stdout == second.stdout
    assert "incident:" in first.stdout
    assert first.stdout != sim("--seed", "8").stdout


def test_a_violation_names_its_seed_and_fails_the_command(monkeypatch, capsys):
    monkeypatch.setattr(RequestSupervisor, "end_preparing", lambda self, tenant: None)
    assert run_in_process("--seeds", "2") == 1
    assert "replay it with --seed 0" in capsys.readouterr().out
    assert run_in_process("--seed", "0") == 1
    assert "VIOLATION: a request is left" in capsys.readouterr().out


def test_a_long_run_fails_if_a_branch_is_never_reached(monkeypatch, capsys):
    assert run_in_process("--seeds", "2") == 0
    monkeypatch.setattr(chaos_sim, "FULL_COVERAGE_SEEDS", 2)
    assert run_in_process("--seeds", "2") == 1
    assert "Never reached: " in capsys.readouterr().out
