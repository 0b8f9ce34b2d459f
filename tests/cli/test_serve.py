"""`ninelives serve`: its flags, and the one sentence with which it refuses to start."""

import json
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny import write_tiny


def refusal(*words, port=0, levels=("info",)):
    command = [sys.executable, "-m", "ninelives", "serve", "--port", str(port), *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert done.returncode in (1, 2)
    *events, sentence = (done.stdout + done.stderr).splitlines()
    assert all(json.loads(event)["level"] in levels for event in events)
    assert sentence.startswith("ninelives")
    assert sentence.endswith(".")
    assert ". " not in sentence
    return sentence


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--max-num-seqs", "0"], "--max-num-seqs cannot be 0"),
        (["--block-size", "many"], "--block-size"),
        (["--enable-lora"], "--enable-lora"),
    ],
)
def test_a_bad_flag_is_named(tiny, flags, words):
    assert words in refusal(tiny, *flags)


def test_a_taken_port_is_named(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}" in refusal(tiny, port=port)


def test_an_unknown_architecture_is_named(tmp_path):
    assert "NovelForCausalLM" in refusal(write_tiny(tmp_path, architectures=["NovelForCausalLM"]))


def test_a_missing_shard_is_named(tmp_path):
    shard = write_tiny(tmp_path, shards=2) / "model-00002-of-00002.safetensors"
    shard.unlink()
    assert f"{shard} is missing" in refusal(tmp_path)


def test_a_truncated_file_is_named(tmp_path):
    weights = write_tiny(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1])
    assert f"{weights} is truncated" in refusal(tmp_path)


def test_an_unexplained_tensor_is_named(tmp_path):
    weights = write_tiny(tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    save_file(tensors | {"model.layers.0.extra.weight": torch.ones(3)}, weights)
    assert "model.layers.0.extra.weight" in refusal(tmp_path)


def test_rfork_with_no_weights_to_read_is_refused(tmp_path):
    (write_tiny(tmp_path) / "model.safetensors").unlink()
    assert "safetensors" in refusal(tmp_path, "--load-format", "rfork", levels=("info", "warning"))
