"""What one rank reads of a checkpoint."""

import threading
from collections import Counter, defaultdict

import numpy as np
import pytest

from ninelives.gpu.worker.loading import load_model
from ninelives.kernels import open_kernels
from ninelives.specs.speculation import Speculation
from ninelives.specs.tensors import STORED_BYTES
from ninelives.weights.checkpoint import Checkpoint
from ninelives.weights.stored import Stored
from tests.gpu.worker.driving import canary_of, worker_spec
from tests.support.tiny import write_tiny
from tests.weights.test_loading import FILE

WIDTHS = {"num_attention_heads": 8, "num_key_value_heads": 4, "linear_num_key_heads": 4}
WIDTHS |= {"linear_value_head_dim": 40, "dtype": "bfloat16"}
ON_EVERY_RANK = ("norm.weight", "norm_embedding.weight", "norm_hidden.weight", "gate.weight", "fc.weight")
SHARED_AT_EDGES = ("weight_scale_inv", "scales", "qzeros", "g_idx")


@pytest.fixture
def reads(monkeypatch):
    """The places in the file of the values that are read, by the name of the thread."""
    places, read = defaultdict(list), Stored.read

    def spy(stored, rows, columns=None):
        values = np.arange(stored.offset, stored.offset + stored.size_bytes, STORED_BYTES[stored.dtype])
        chosen = values.reshape(stored.shape)[rows]
        places[threading.current_thread().name].append((chosen[:, columns] if columns else chosen).ravel())
        return read(stored, rows, columns)

    monkeypatch.setattr(Stored, "read", spy)
    return places


def read_by(spec, reads):
    reads.clear()
    load_model(spec, open_kernels("cpu"), lambda done, total: None, 1 << 40, alone=True)
    return np.unique(np.concatenate([part for parts in reads.values() for part in parts]))


@pytest.mark.parametrize("by_expert", [False, True])
@pytest.mark.parametrize("quant", [None, "fp8", "gptq_asym", "gptq_act_order"])
def test_each_weight_is_read_by_one_rank_alone(tmp_path, reads, quant, by_expert):
    write_tiny(tmp_path, "qwen3_5_moe", quant=quant, **WIDTHS)
    mtp = Speculation(method="mtp", drafts=1)
    spec = worker_spec(tmp_path, ranks=4, expert_parallel=by_expert, speculation=mtp, load_threads=2)
    readers = np.zeros((tmp_path / FILE).stat().st_size, int)
    for rank in spec.each_rank():
        readers[read_by(rank, reads)] += 1
    seen = Counter()
    for name, found in Checkpoint.open(tmp_path)._left.items():
        stored = found.stored(name, list(STORED_BYTES))
        counts = readers[stored.offset : stored.offset + stored.size_bytes : STORED_BYTES[stored.dtype]]
        if not name.endswith(SHARED_AT_EDGES):
            is_copied = "visual" in name or name.endswith(ON_EVERY_RANK)  # the tower has only two heads
            expected = 4 if is_copied else 1
            assert set(counts) == {expected}, name
            seen[expected] += 1
    assert seen[1] > 50


def test_threads_read_ahead_only_when_asked_and_change_nothing(tmp_path, reads):
    folder = write_tiny(tmp_path, "qwen3_moe", quant="gptq", shards=3)
    expected = canary_of(worker_spec(folder))
    assert not any(name.startswith("reading") for name in reads)
    assert canary_of(worker_spec(folder, load_threads=3)) == expected
    assert 1 <= sum(name.startswith("reading") for name in reads) <= 3
