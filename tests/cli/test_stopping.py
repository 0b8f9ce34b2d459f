"""A signal at any moment of a start gives one sentence, and leaves no process."""

import signal

import pytest

from tests.cli.commands import Command
from tests.cli.holding import holding_at
from tests.cli.hub import MODEL

slow = pytest.mark.slow
SENTENCES = {signal.SIGINT: "ninelives: Stopped by Ctrl-C.", signal.SIGTERM: "ninelives: Stopped by SIGTERM."}


def stop(command, number, is_there, levels=("info",)):
    command.wait_running_for(is_there)
    command.signal(number)
    assert command.wait() == 128 + number
    assert command.sentence(levels) == SENTENCES[number]


@pytest.mark.parametrize(
    ("name", "moment", "number"),
    [
        ("serve", "first import", signal.SIGINT),
        ("serve", "log's import", signal.SIGINT),
        ("serve", "server's import", signal.SIGTERM),
        ("plan", "tokenizer's import", signal.SIGINT),
        ("serve", "tokenizer's import", signal.SIGTERM),
        pytest.param("serve", "weights", signal.SIGINT, marks=slow),
    ],
)
def test_a_signal_stops_a_start(tiny, tmp_path, name, moment, number):
    with Command(name, tiny, "--port", 0, env=holding_at(tmp_path, moment)) as command:
        stop(command, number, (tmp_path / moment).exists)


def test_ctrl_c_ends_the_compiler_too(tiny, tmp_path):
    env = holding_at(tmp_path, "compile", "tokenizer's import") | {"NINELIVES_CACHE_DIR": str(tmp_path)}
    with Command("serve", tiny, "--port", 0, env=env) as command:
        stop(command, signal.SIGINT, (tmp_path / "compile").exists)
        assert len(command.family) == 2  # the worker and its compiler


@slow
def test_a_self_check_says_why_it_is_slow_and_ctrl_c_ends_it(tiny, tmp_path):
    (tmp_path / "file").touch()
    env = holding_at(tmp_path, "compile", "self-check") | {"NINELIVES_CACHE_DIR": str(tmp_path / "file")}
    with Command("serve", tiny, "--port", 0, env=env) as command:
        command.wait_running_for(lambda: "set NINELIVES_CACHE_DIR" in command.output())
        stop(command, signal.SIGINT, (tmp_path / "self-check").exists, levels=("info", "warning"))
        assert "a first start compiles them" in command.output()


@pytest.mark.parametrize(
    ("name", "file"), [("plan", "config.json"), pytest.param("serve", "model.safetensors", marks=slow)]
)
def test_ctrl_c_does_not_wait_for_a_download(hub, name, file):
    hub.stalls_at = file
    with Command(name, MODEL, "--port", 0, env=hub.env | {"HF_HUB_DOWNLOAD_TIMEOUT": "3600"}) as command:
        stop(command, signal.SIGINT, hub.stalled.is_set)
