"""What a worker takes over from an earlier one, and what it refuses to."""

import ctypes
import errno
import mmap
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ninelives.errors import UnreadableWeights
from ninelives.gpu.worker.kept_pools import KeptPools
from ninelives.gpu.worker.startup import start
from tests.gpu.worker.driving import BACKENDS, worker_spec
from tests.gpu.worker.outliving import Succession, check_succession
from tests.support.tiny import write_tiny


@pytest.fixture
def pools(monkeypatch):
    """Every array of a pool, as it is allocated."""
    arrays, allocate = [], KeptPools.allocate
    monkeypatch.setattr(KeptPools, "allocate", lambda *given: arrays.append(allocate(*given)) or arrays[-1])
    return arrays


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("llama", {"dtype": "bfloat16"}),
        ("qwen3", {"quant": "gptq"}),
        ("qwen3_5_moe", {"quant": "fp8"}),
    ],
)
def test_a_successor_reads_no_file_and_goes_on_from_the_pools(tmp_path, backend, kind, options):
    check_succession(write_tiny(tmp_path / "model", kind, **options), backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["llama", "qwen3_5"])
def test_a_flipped_bit_is_found_if_the_answer_depends_on_it(tmp_path, pools, backend, kind):
    both, random, found = (
        Succession(write_tiny(tmp_path / "model", kind), backend),
        np.random.default_rng(0),
        0,
    )
    arrays, verifier = pools[: len(pools) // 2], both.second.verifier
    saved = [array.copy() for array in arrays]
    places = [
        (index, at) for index, array in enumerate(arrays) for at in random.choice(np.flatnonzero(array), 40)
    ]
    for lease, (index, at) in enumerate(places, 1):
        for array, copy in zip(arrays, saved, strict=True):
            array[:] = copy
        verifier._pages[0]._is_trusted[:] = False
        verifier.unverified_slots.update(range(both.spec.num_slots))
        arrays[index][at] ^= 1 << random.integers(8)
        result = both.resume(lease)
        found += result.fault == "cache spoilt"
        assert (
            result.fault == "cache spoilt" or result.scores == both.expected.scores or backend == "reference"
        )
        assert result.fault or result.scores[0].logprob == pytest.approx(
            both.expected.scores[0].logprob, abs=1e-5
        )
    assert len(places) / 5 < found < len(places)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_live_state_is_never_taken_for_a_snapshot(tmp_path, backend):
    both = Succession(write_tiny(tmp_path / "model", "qwen3_5"), backend)
    assert both.resume(snapshot=0).spoilt_from == 8


def test_shards_that_come_back_one_by_one_are_waited_for(tmp_path):
    (write_tiny(tmp_path, shards=2) / "model.safetensors.index.json").unlink()
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(UnreadableWeights, match="has 1 of 2 weights files"):
        start(worker_spec(tmp_path), lambda done, total: None)


def test_kept_weights_cannot_be_written(tmp_path):
    def read_only():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {int(line.split("-")[0], 16) for line in lines if " r--s " in line and "ninelives" in line}

    before, both = read_only(), Succession(write_tiny(tmp_path / "model"), "cpu")
    first, second = read_only() - before
    with Path("/dev/zero").open("rb", buffering=0) as zeros:
        for address in (first, second):
            with pytest.raises(OSError, match=os.strerror(errno.EFAULT)):
                zeros.readinto((ctypes.c_char * mmap.PAGESIZE).from_address(address))
    assert both.resume().tokens == both.expected.tokens


@pytest.mark.parametrize("name", ["model.layers.1.mlp.up_proj", "model.norm", "model.embed_tokens"])
@pytest.mark.parametrize("change", ["one value", "two values swapped"])
def test_a_fingerprint_changes_with_its_weights_alone(tmp_path, name, change):
    def fingerprints():
        return start(worker_spec(tmp_path), lambda done, total: None)[1].fingerprints

    path = write_tiny(tmp_path) / "model.safetensors"
    before, tensors = fingerprints(), {key: value.clone() for key, value in load_file(path).items()}
    values = tensors[f"{name}.weight"].view(-1)
    if change == "one value":
        values[-1] = torch.nextafter(values[-1], values[-1] + 1)
    else:
        values[[0, -2]] = values[[-2, 0]]
    save_file(tensors, path)
    (changed,) = (key for key, value in fingerprints().items() if value != before[key])
    assert name in changed
