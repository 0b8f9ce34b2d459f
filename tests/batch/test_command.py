"""`ninelives run-batch` as a real process, with real signals."""

import signal

import psutil
import pytest

from tests.batch.files import read_lines, request, tokens_of, write_lines
from tests.cli.commands import Command

COUNT = 100


@pytest.mark.slow
def test_a_run_that_is_killed_and_then_stopped_ends_with_the_tokens_of_a_calm_one(tiny, tmp_path):
    lines = [request(f"r{i}", prompt="Once", max_tokens=100, ignore_eos=True) for i in range(COUNT)]
    source, calm, target = write_lines(tmp_path / "in.jsonl", lines), tmp_path / "calm", tmp_path / "out"
    words = ("run-batch", "-i", source, "--model", tiny, "--no-warm-spare", "-o")
    with Command(*words, calm) as command:
        assert command.wait() == 0 and '"warning"' not in command.output(), command.output()
    target.touch()
    for number, status in ((signal.SIGKILL, -9), (signal.SIGINT, 130)):
        with Command(*words, target, "--max-num-seqs", 1) as command:
            done = target.read_bytes().count(b"\n")
            command.wait_running_for(lambda done=done: target.read_bytes().count(b"\n") > done)
            sockets = psutil.Process(command.process.pid).net_connections("all")
            assert psutil.CONN_LISTEN not in {one.status for one in sockets}
            command.signal(number)
            assert command.wait() == status
            told = command.output()
    assert f"{len(read_lines(target))} of {COUNT} lines are done; run the same command" in told
    with Command(*words, target) as command:
        assert command.wait() == 0, command.output()
    assert tokens_of(read_lines(target)) == tokens_of(read_lines(calm))
    assert len(read_lines(target)) == COUNT


def test_a_url_is_refused_in_one_sentence(tiny, tmp_path):
    with Command(
        "run-batch", "-i", "https://localhost/in.jsonl", "-o", tmp_path / "out", "--model", tiny
    ) as command:
        assert command.wait() == 1 and "no URL" in command.sentence()
