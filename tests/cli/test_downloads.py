"""A model that cannot be fetched is refused in a sentence, and one in the cache needs no hub."""

import json
import subprocess
import sys
from os import environ

import pytest

from tests.cli.commands import Command
from tests.cli.hub import MODEL
from tests.support.servers import run_server

pytestmark = pytest.mark.slow

IMPATIENT = {"HF_HUB_ETAG_TIMEOUT": "1"}


def refusal(hub, model=MODEL, *flags, **env):
    """`plan` fetches as `serve` does, and starts no worker."""
    with Command("plan", model, *flags, env=hub.env | env) as command:
        assert command.wait() == 1
        return command.sentence()


def test_a_wrong_name_is_named(hub):
    with Command("serve", "acme/tyni", "--port", 0, env=hub.env) as command:
        assert command.wait() == 1
        assert "acme/tyni is neither a folder nor a model that the hub lets you read" in command.sentence()


@pytest.mark.parametrize(("status", "advice"), [(403, "check the name"), (503, "try again later")])
def test_a_hub_that_refuses_is_quoted(hub, status, advice):
    hub.status = status
    assert f"status {status}; {advice}" in refusal(hub)


def test_a_hub_that_cannot_be_reached_is_blamed(hub):
    hub.stalls_at = "/"
    assert "timed out); check the network" in refusal(hub, **IMPATIENT)
    hub.close()
    assert "Connection refused); check the network" in refusal(hub)
    assert "unset HF_HUB_OFFLINE" in refusal(hub, HF_HUB_OFFLINE="1")


def test_a_cache_that_cannot_be_written_is_named(hub, tmp_path):
    (tmp_path / "file").touch()
    sentence = refusal(hub, MODEL, "--download-dir", tmp_path / "file" / "models")
    assert f"into {tmp_path}/file/models (Not a directory); set --download-dir" in sentence


def fetch(hub, script):
    script = f"from ninelives.config.source import *; source = Source({MODEL!r}); {script}"
    command = [sys.executable, "-c", script]
    return subprocess.run(command, env=environ | hub.env, capture_output=True, text=True, timeout=120)


def test_a_hub_that_falls_silent_while_it_lists_the_files_is_blamed(hub):
    hub.stalls_at, hub.env["HF_HUB_ETAG_TIMEOUT"] = "/tree/", "1"
    done = fetch(hub, "import time; time.sleep = bool; source.fetch(SMALL_FILES)")  # no pause between tries
    assert hub.stalled.is_set() and "timed out); check the network" in done.stderr


def test_bad_defaults_are_refused_by_plan_and_before_the_weights_are_fetched(hub):
    defaults = ("--override-generation-config", '{"temperature": -1}')
    assert "temperature" in refusal(hub, MODEL, *defaults)
    hub.stalls_at = ".safetensors"
    with Command("serve", MODEL, "--port", 0, *defaults, env=hub.env) as command:
        assert command.wait() == 1 and "temperature" in command.sentence()
    assert not hub.stalled.is_set()


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("hf_quant_config.json", b'{"quantization": {"quant_algo": "INT4_AWQ"}}', "algorithm INT4_AWQ"),
        ("generation_config.json", b'{"num_beams": 4}', "sets num_beams"),
    ],
    ids=["quantisation", "generation"],
)
def test_plan_fetches_every_file_that_configures_the_model(hub, file, content, words):
    hub.files[file] = content
    assert words in refusal(hub)


def test_the_folders_of_a_models_modules_are_fetched_and_no_others(hub):
    kinds = {"1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    wanted = ["1_Pooling/config.json", "2_Dense/config.json", "2_Dense/model.safetensors"]
    hub.files |= dict.fromkeys([*wanted, "onnx/config.json"], b"{}") | {
        "modules.json": json.dumps(modules).encode()
    }
    script = "source.fetch(SMALL_FILES); at = source.fetch(WEIGHT_FILES); "
    done = fetch(hub, script + "print(*sorted(one.relative_to(at) for one in at.glob('*/*')))")
    assert (done.stdout.split(), done.stderr) == (wanted, "")


def test_the_weights_are_of_the_commit_that_the_config_was(hub):
    first, hub.next_commit = hub.commit, "b" * 40
    done = fetch(hub, "source.fetch(SMALL_FILES); print(*source.fetch(WEIGHT_FILES).glob('*.safetensors'))")
    assert done.stdout.endswith(f"/{first}/model.safetensors\n")
    assert hub.commit != first


def test_a_cache_without_the_weights_does_not_pass_for_the_model(hub):
    assert fetch(hub, "source.fetch(SMALL_FILES)").returncode == 0
    hub.close()
    done = fetch(hub, "print(source.fetch(SMALL_FILES).name); source.fetch(WEIGHT_FILES)")
    assert done.stdout == f"{hub.commit}\n"
    assert done.stderr.endswith("Connection refused); check the network.\n")


def test_a_model_in_the_cache_is_served_on_a_silent_network(hub):
    assert fetch(hub, "source.fetch(SMALL_FILES); source.fetch(WEIGHT_FILES)").returncode == 0
    hub.stalls_at = "/"
    with run_server(MODEL, env=environ | hub.env | IMPATIENT) as server:
        assert hub.stalled.is_set()
        assert {event["level"] for event in server.events()} == {"info"}
