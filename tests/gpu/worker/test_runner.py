"""The runner's side of the plan contract: refusals, faults, scoring windows, memory and the canary."""

import math
import subprocess
import sys

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save_file

from ninelives.errors import InvariantError, StartupError
from ninelives.gpu.worker.runner import Runner
from ninelives.gpu.worker.setup import set_up
from ninelives.gpu.worker.startup import canary
from ninelives.messages.steps import Opening, Plan, Row, RowResult, Sampling
from ninelives.specs.device import DeviceSpec
from tests.gpu.worker.driving import (
    BACKENDS,
    SCORED,
    Host,
    Request,
    canary_of,
    load,
    random_tokens,
    worker_spec,
)
from tests.support.tiny import write_tiny

POISON = 260
NON_FINITE = RowResult(fault="non-finite logits")
LOG = tuple(range(201, 211))


def spoil(folder, name, index):
    tensors = load_file(folder / "model.safetensors")
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    tensors[name][index] = math.nan
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return spoil(write_tiny(tmp_path_factory.mktemp("model")), "model.embed_tokens.weight", POISON)


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def runner(folder, backend):
    return load(worker_spec(folder, backend, page_size=4, num_pages=8, max_length=12, max_step_tokens=16))


def opening(lease, tokens=LOG, sampling=SCORED, score_from=1):
    return Opening(lease, tuple(tokens), len(tokens), sampling, score_from)


def execute(runner, openings, rows, *, epoch=0, closings=()):
    return runner.execute(Plan(epoch, 0, list(closings), openings, rows)).rows


def stored_pages(runner):
    """Each page's bytes. Kernels mask stale cells, so scrubbing shows nowhere else."""
    pool = torch.as_tensor(runner.loaded.caches.page_pools[0]._pool).flatten().view(torch.uint8)
    size = 4 * runner.spec.model.kv_bytes_per_token("float32")
    return pool[: 8 * size].view(torch.float32).view(8, -1)


@pytest.mark.parametrize(
    ("openings", "rows", "words"),
    [
        ([], [Row(9, 0, 1, (3,))], "unknown"),
        ([], [Row(0, 3, 4, ())], "last row ended at 2"),
        ([], [Row(0, 2, 2, ())], "empty"),
        ([], [Row(0, 2, 11, (1, 2))], "outside 0 to 10"),
        ([], [Row(0, 2, 5, ())], "too few"),
        ([], [Row(0, 2, 5, (8,))], "outside the pool"),
        ([], [Row(0, 2, 5, (-1,))], "outside the pool"),
        ([], [Row(0, 2, 3, ()), Row(0, 2, 3, ())], "more than one row"),
        ([opening(0)], [], "already open"),
        ([opening(1)], [Row(1, -1, 2, (3,))], "outside 0 to"),
        ([opening(1, LOG * 2)], [], "log of 20 tokens, above the limit of 12"),
        ([opening(1)], [Row(1, 0, 13, (3, 4, 5, 6))], "outside 0 to 12"),
        ([opening(1)], [Row(1, 0, 2, (3, 4, 5, 6))], "too many"),
        ([opening(1, sampling=Sampling(logprobs=21))], [], "above the limit of 20"),
        ([opening(lease) for lease in range(1, 257)], [], "257 leases exceed"),
        ([opening(1)], [Row(0, 2, 10, (1, 2)), Row(1, 0, 10, (3, 4, 5))], "limit of 16"),
        ([opening(1, ())], [], "prompt of 0"),
        ([opening(1, (201, 20199))], [], "in its log"),
        ([opening(1, (201, -201))], [], "in its log"),
        ([opening(1, sampling=Sampling(logit_bias=((20199, 1.0),)))], [], "logit bias"),
        ([opening(1, sampling=Sampling(allowed_token_ids=(20199,)))], [], "allowed ids"),
        ([opening(1, sampling=Sampling(stop_token_ids=(20199,)))], [], "stop ids"),
        ([opening(1, sampling=Sampling(logprobs=-1))], [], "negative"),
    ],
)
def test_a_broken_plan_is_refused_and_changes_nothing(folder, openings, rows, words):
    runner = load(worker_spec(folder, page_size=4, num_pages=8, max_length=12, max_step_tokens=16))
    execute(runner, [opening(0)], [Row(0, 0, 2, (0,))])
    with pytest.raises(InvariantError, match=words) as caught:
        execute(runner, openings, rows)
    assert "201" not in str(caught.value)
    old, new = execute(runner, [opening(1)], [Row(0, 2, 4, ()), Row(1, 0, 4, (3,))])
    assert old.prompt_scores == new.prompt_scores[2:]


@pytest.mark.parametrize("forgetting", [{"epoch": 1}, {"closings": [0, 77]}])
def test_a_closing_or_a_new_epoch_forgets_the_lease(runner, forgetting):
    execute(runner, [opening(0)], [Row(0, 0, 2, (0,))])
    assert execute(runner, [], [], **forgetting) == []
    with pytest.raises(InvariantError, match="unknown"):
        execute(runner, [], [Row(0, 2, 3, ())], epoch=forgetting.get("epoch", 0))


def test_prompt_scores_cover_exactly_the_wanted_positions(runner):
    execute(runner, [opening(0, score_from=5)], [])
    rows = [Row(0, 0, 4, (0, 1, 2)), Row(0, 4, 7, ()), Row(0, 7, 10, ()), Row(0, 10, 11, ())]
    results = [execute(runner, [], [row])[0] for row in rows]
    assert [len(result.prompt_scores or ()) for result in results] == [0, 3, 2, 0]
    assert [bool(result.tokens) for result in results] == [False, False, True, True]


def test_logits_are_held_in_slices(folder, monkeypatch):
    whole, sliced = ([Request(random_tokens(9, seed)) for seed in range(5)] for _ in range(2))
    host, heights = Host(folder), []
    host.generate(whole, 2)
    host = Host(folder, device=DeviceSpec(logits_bytes=3 * 4 * host.spec.model.vocab_size))
    model = host.runner.loaded.model
    logits = model.logits
    monkeypatch.setattr(model, "logits", lambda hidden: heights.append(hidden.count) or logits(hidden))
    host.generate(sliced, 2)
    assert max(heights) == 3
    assert [request.scores for request in sliced] == [request.scores for request in whole]


@pytest.mark.parametrize("end", [3, 4], ids=["in a chunk that samples nothing", "at the end of the log"])
def test_a_non_finite_row_faults_alone_and_repeats_its_fault(runner, end):
    openings = [opening(0), opening(1, (20, POISON, 21, 22), Sampling())]
    (expected,) = execute(runner, [opening(2)], [Row(2, 0, 10, (5, 6, 7))])
    faulted, sound = execute(runner, openings, [Row(1, 0, end, (3,)), Row(0, 0, 10, (0, 1, 2))])
    assert faulted == NON_FINITE
    assert sound.tokens == expected.tokens
    assert sound.scores[0].logprob == pytest.approx(expected.scores[0].logprob, abs=1e-5)
    assert execute(runner, [], [Row(1, end, 5, (4,))]) == [NON_FINITE]


def test_non_finite_logits_fault_and_fail_the_canary(tmp_path, backend):
    spec = worker_spec(spoil(write_tiny(tmp_path), "lm_head.weight", -1), backend)
    runner = Runner(spec, set_up(spec, lambda done, total: None))
    openings = [opening(0, sampling=Sampling(allowed_token_ids=(5,))), opening(1)]
    assert execute(runner, openings, [Row(0, 0, 10, (0,)), Row(1, 0, 4, (1,))]) == [NON_FINITE] * 2
    with pytest.raises(StartupError, match="non-finite"):
        canary(runner)


def test_a_row_with_every_token_dropped_faults(runner):
    sampling = Sampling(allowed_token_ids=(5,), stop_token_ids=(5,), min_tokens=1, logprobs=1)
    assert execute(runner, [opening(0, (20,), sampling)], [Row(0, 0, 1, (0,))]) == [
        RowResult(fault="no token to pick")
    ]


def test_a_faulted_page_is_zeroed_when_it_is_fresh_and_kept_when_it_is_cached(runner):
    (expected,) = execute(runner, [opening(0, LOG[:5])], [Row(0, 0, 5, (0, 1))])
    assert execute(runner, [opening(1, (*LOG[:4], *[POISON] * 4))], [Row(1, 4, 8, (0, 2))]) == [NON_FINITE]
    assert stored_pages(runner)[2].isnan().all()
    (result,) = execute(runner, [opening(0, LOG[:5])], [Row(0, 4, 5, (0, 2))], epoch=1)
    assert result.scores[0].logprob == pytest.approx(expected.scores[0].logprob, abs=1e-5)
    assert stored_pages(runner)[2].isfinite().all()
    assert (stored_pages(runner)[2] == 0).float().mean() == 0.75


def test_a_refused_allocation_is_a_memory_error_and_the_runner_carries_on(runner, backend, monkeypatch):
    (expected,) = execute(runner, [opening(0)], [Row(0, 0, 10, (0, 1, 2))])
    too_much = {
        "reference": lambda x: torch.empty(2**60),
        "cpu": lambda x: runner.loaded.kernels._stream.rows(2**50, 1),
    }
    with monkeypatch.context() as patch:
        patch.setattr(runner.loaded.model, "logits", too_much[backend])
        with pytest.raises(MemoryError):
            execute(runner, [opening(1)], [Row(1, 0, 10, (3, 4, 5))])
    assert execute(runner, [opening(1)], [Row(1, 0, 10, (3, 4, 5))], epoch=1) == [expected]


@pytest.mark.parametrize(("page_size", "num_pages", "max_length"), [(1, 1, 2), (1, 3, 9), (16, 1, 512)])
def test_the_canary_repeats_in_any_pool(folder, page_size, num_pages, max_length):
    sizes = {"page_size": page_size, "num_pages": num_pages, "max_length": max_length, "max_step_tokens": 1}
    first, second, oracle = (canary_of(worker_spec(folder, k, **sizes)) for k in ("cpu", "cpu", "reference"))
    assert len(first) >= 3
    assert first == second == pytest.approx(oracle, abs=1e-4)


def test_a_cpu_worker_imports_no_framework(folder):
    script = (
        "import sys, msgspec\n"
        "from ninelives.gpu.worker.startup import WorkerSpec, start\n"
        "start(msgspec.json.decode(sys.argv[1], type=WorkerSpec), lambda *_: None)\n"
        "print({'numba', 'torch', 'transformers'} & set(sys.modules))"
    )
    spec = msgspec.json.encode(worker_spec(folder)).decode()
    assert subprocess.check_output([sys.executable, "-c", script, spec], text=True) == "set()\n"
