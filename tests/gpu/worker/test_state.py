"""Recurrent state: slots, snapshots and their tags."""

import pytest

from ninelives.errors import InvariantError, StartupError
from ninelives.gpu.worker.startup import canary
from ninelives.messages.steps import Opening, Plan, Row
from tests.gpu.worker.driving import BACKENDS, SCORED, load, oracle_logprobs, random_tokens, worker_spec
from tests.support.memory import growth_of_a_load, in_a_new_process
from tests.support.tiny import write_tiny

LOG, OTHER = tuple(random_tokens(12)), tuple(random_tokens(12, seed=1))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model"), "qwen3_5")


def open_runner(folder, backend="cpu"):
    return load(worker_spec(folder, backend, page_size=1, num_slots=6))


def opening(lease, slot, snapshot=-1, tokens=LOG):
    return Opening(lease, tokens, len(tokens), SCORED, 1, slot, snapshot)


def first_row(lease, start, end, saves=(), donor=0):
    """Each lease has 12 pages of its own, and takes those before `start` from the donor."""
    pages = [12 * (donor if position < start else lease) + position for position in range(12)]
    return Row(lease, start, end, tuple(pages), saves)


def execute(runner, openings, rows, *, epoch=0, closings=()):
    return runner.execute(Plan(epoch, 0, list(closings), openings, rows)).rows


def logprobs(result):
    return [score.logprob for score in (*(result.prompt_scores or ()), *result.scores)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_short_prompts_on_a_used_slot_match_transformers(folder, backend):
    runner, prompts = open_runner(folder, backend), [OTHER[:length] for length in range(1, 6)]
    execute(runner, [opening(0, 2)], [first_row(0, 0, 12)])
    for prompt, expected in zip(prompts, oracle_logprobs(folder, prompts), strict=True):
        (result,) = execute(
            runner, [opening(0, 2, tokens=prompt)], [first_row(0, 0, len(prompt))], closings=[0]
        )
        wanted = [
            float(row[token]) for row, token in zip(expected, (*prompt[1:], *result.tokens), strict=True)
        ]
        assert logprobs(result) == pytest.approx(wanted, abs=1e-3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("slots", "saves"),
    [((2, 1), ()), ((1, 2), ()), ((2, 3), ()), ((3, 1), ()), ((3, 4), ((5, 2), (12, 1)))],
    ids=["swapped", "in place", "onto the later source", "onto the earlier source", "saved over"],
)
def test_every_restore_reads_before_any_slot_is_written(folder, backend, slots, saves):
    runner = open_runner(folder, backend)
    (whole,) = execute(runner, [opening(0, 0)], [first_row(0, 0, 12, ((2, 1), (7, 2)))])
    openings = [opening(1, slots[0], snapshot=1), opening(2, slots[1], snapshot=2)]
    early, late = execute(runner, openings, [first_row(1, 2, 12, saves), first_row(2, 7, 12)])
    assert logprobs(early) == pytest.approx(logprobs(whole)[2:], abs=1e-4)
    assert logprobs(late) == pytest.approx(logprobs(whole)[7:], abs=1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_slot_is_zeroed_only_after_it_was_restored_from(folder, backend):
    runner = open_runner(folder, backend)
    (whole,) = execute(runner, [opening(0, 0)], [first_row(0, 0, 12, ((7, 1),))])
    openings = [opening(1, 1), opening(2, 2, snapshot=1)]
    fresh, restored = execute(runner, openings, [first_row(1, 0, 12), first_row(2, 7, 12)])
    assert logprobs(fresh) == pytest.approx(logprobs(whole), abs=1e-4)
    assert logprobs(restored) == pytest.approx(logprobs(whole)[7:], abs=1e-4)


@pytest.mark.parametrize(
    ("openings", "rows", "words"),
    [
        ([opening(1, -1)], [], "slot -1 .* pool of 6"),
        ([opening(1, 6)], [], "slot 6 .* pool of 6"),
        ([opening(1, 2, snapshot=6)], [], "snapshot 6 in a pool of 6"),
        ([opening(1, 2)], [first_row(1, 3, 5)], "starts at 3, but has no snapshot"),
        ([opening(1, 2, snapshot=1)], [first_row(1, 2, 5)], "slot 1 holds the state at 3"),
        ([opening(1, 2, snapshot=1)], [first_row(1, 0, 5)], "slot 1 holds the state at 3"),
        ([opening(1, 2, snapshot=4)], [first_row(1, 3, 5)], "slot 4 holds no snapshot"),
        ([opening(1, 0)], [first_row(1, 0, 5), Row(0, 4, 5, ())], "slot 0 is written twice"),
        ([], [Row(0, 4, 8, (), ((5, 0),))], "slot 0 is written twice"),
        ([], [Row(0, 4, 8, (), ((5, 2), (6, 2)))], "slot 2 is written twice"),
        ([], [Row(0, 4, 8, (), ((4, 2),))], "do not rise"),
        ([], [Row(0, 4, 8, (), ((9, 2),))], "do not rise"),
        ([], [Row(0, 4, 8, (), ((6, 2), (6, 3)))], "do not rise"),
        ([], [Row(0, 4, 8, (), ((6, 6),))], "outside the pool of 6"),
    ],
)
def test_a_plan_that_misuses_slots_is_refused_and_changes_nothing(folder, openings, rows, words):
    runner = open_runner(folder)
    execute(runner, [opening(0, 0)], [first_row(0, 0, 4, ((3, 1),))])
    with pytest.raises(InvariantError, match=words):
        execute(runner, openings, rows)
    old, new = execute(runner, [opening(1, 2, snapshot=1)], [Row(0, 4, 12, ()), first_row(1, 3, 12)])
    assert logprobs(old) == logprobs(new)[1:]


@pytest.mark.parametrize(("slot", "saves"), [(0, ()), (1, ((4, 0),))], ids=["by a lease", "by a save"])
def test_a_live_state_overwritten_at_its_own_position_is_noticed(folder, slot, saves):
    runner = open_runner(folder)
    execute(runner, [opening(0, 0)], [first_row(0, 0, 4)])
    execute(runner, [opening(1, slot, tokens=OTHER)], [first_row(1, 0, 4, saves)])
    with pytest.raises(InvariantError, match="slot 0 was overwritten"):
        execute(runner, [], [Row(0, 4, 5, ())])


def test_a_new_epoch_forgets_the_snapshots(folder):
    runner = open_runner(folder)
    execute(runner, [opening(0, 0)], [first_row(0, 0, 4, ((3, 1),))])
    with pytest.raises(InvariantError, match="slot 1 holds no snapshot"):
        execute(runner, [opening(1, 2, snapshot=1)], [first_row(1, 3, 5)], epoch=1)


def test_a_step_that_runs_out_of_memory_leaves_no_snapshot(folder, monkeypatch):
    runner = open_runner(folder)
    execute(runner, [opening(0, 0)], [first_row(0, 0, 4, ((3, 1),))])
    with monkeypatch.context() as patch:
        patch.setattr(runner.loaded.model, "logits", lambda x: runner.loaded.kernels._stream.rows(2**50, 1))
        with pytest.raises(MemoryError):
            execute(runner, [], [Row(0, 4, 8, (), ((6, 1),))])
    with pytest.raises(InvariantError, match="slot 1 holds no snapshot"):
        execute(runner, [opening(1, 2, snapshot=1)], [first_row(1, 3, 5)])


def test_a_model_without_state_takes_no_slot_and_a_hybrid_needs_one(folder, tiny):
    runner = load(worker_spec(tiny, page_size=1))
    with pytest.raises(InvariantError, match="no recurrent state"):
        execute(runner, [opening(0, 0)], [])
    with pytest.raises(InvariantError, match="outside the pool of 0"):
        execute(runner, [opening(0, -1)], [first_row(0, 0, 4, ((3, 1),))])
    with pytest.raises(StartupError, match="at least one state slot"):
        load(worker_spec(folder, num_slots=0))


@pytest.mark.parametrize("backend", BACKENDS)
def test_slots_cost_nothing_until_they_are_used(folder, backend):
    spec = worker_spec(folder, backend, num_slots=20_000)
    runner = load(spec)
    assert canary(runner) == canary(runner)
    grown, _ = in_a_new_process(growth_of_a_load, spec)
    assert grown < 0.1 * spec.num_slots * spec.model.state_bytes("float32")
    with pytest.raises(StartupError, match=r"too little memory for .* of recurrent state"):
        load(worker_spec(folder, backend, num_slots=2**45))
