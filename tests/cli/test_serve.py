"""`ninelives serve`: its flags, and the one sentence with which it refuses to start."""

import socket

import pytest
import torch
from safetensors.torch import load_file, save_file

from ninelives.cli.limits import MIN_ADDRESS_KIB
from tests.cli.commands import Command
from tests.support.tiny import write_tiny

pytestmark = pytest.mark.slow


def refusal(*words, port=0, levels=("info",), **options):
    with Command("serve", "--port", port, *words, **options) as command:
        assert command.wait() == 1
        return command.sentence(levels)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--max-num-seqs", "0"], "--max-num-seqs cannot be 0"),
        (["--block-size", "many"], "--block-size"),
        (["--lora-modules", "a=b"], "--enable-lora"),
    ],
)
def test_a_bad_flag_is_named(tiny, flags, words):
    assert words in refusal(tiny, *flags)


def test_a_taken_port_is_named_before_the_model_is_looked_at(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} (Address already in use)" in refusal(tmp_path / "absent", port=port)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--hf-overrides.vocab_size", 10**12], "of memory is available; use more memory"),
        (["--kv-cache-memory-bytes", "900T"], "lower --kv-cache-memory-bytes"),
    ],
)
def test_what_does_not_fit_the_memory_is_refused(tiny, flags, words):
    assert words in refusal(tiny, *flags)


def test_an_address_space_too_small_for_the_libraries_is_refused(tiny):
    assert f"raise ulimit -v to {MIN_ADDRESS_KIB}" in refusal(tiny, address_kib=300_000)


def test_a_cache_beyond_the_address_space_is_refused(tiny):
    flags = ("--kv-cache-memory-bytes", MIN_ADDRESS_KIB << 11)
    assert "lower --kv-cache-memory-bytes" in refusal(tiny, *flags, address_kib=2 * MIN_ADDRESS_KIB)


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
