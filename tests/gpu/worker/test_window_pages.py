"""The worker's side of window pages, with pages of 4 tokens and a window of 21."""

import os
from contextlib import closing

import pytest
import torch

from ninelives.errors import InvariantError
from ninelives.gpu.vault import VARIABLE, Vault, Vaults
from ninelives.messages.steps import Opening, Plan, Row, Sampling
from ninelives.specs.device import DeviceSpec
from tests.gpu.worker.driving import BACKENDS, load, random_tokens, worker_spec
from tests.support.tiny import write_tiny

LOG = tuple(random_tokens(42))
PAGES, WINDOW_PAGES = tuple(range(11)), tuple(range(11, 0, -1))
SIZES = {"page_size": 4, "num_pages": 16, "num_window_pages": 12, "max_length": 64, "max_step_tokens": 64}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("model"), "ministral")


def run(runner, lease, start, window_pages, end=42):
    opening = Opening(lease, LOG[:end], end, Sampling(temperature=0, logprobs=0), end)
    row = Row(lease, start, end, PAGES[: -(-end // 4)], window_pages=window_pages)
    return runner.execute(Plan(1, lease, [], [opening], [row])).rows[0]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_successor_verifies_the_window_of_a_hit_and_nothing_before_it(folder, backend, monkeypatch):
    spec = worker_spec(folder, backend, device=DeviceSpec(outlives=True, max_leases=4, max_rows=4), **SIZES)
    with closing(Vault()) as weights, closing(Vault()) as pools:

        def start():
            descriptors = Vaults(weights, pools).descriptors
            monkeypatch.setenv(VARIABLE, " ".join(str(os.dup(one)) for one in descriptors))
            return load(spec)

        expected, successor = run(start(), 1, 0, WINDOW_PAGES), start()
    successor.loaded.caches.zero([*WINDOW_PAGES[:5], 0], in_window=True)
    assert run(successor, 1, 41, (6, 5, 3, 4, 2, 1)).spoilt_from == 28
    result = run(successor, 2, 41, WINDOW_PAGES[5:])
    assert result.tokens == expected.tokens
    assert result.scores[0].logprob == pytest.approx(expected.scores[0].logprob, abs=1e-4)


def test_the_window_pages_of_a_non_finite_row_are_zeroed_before_their_next_use(folder):
    runner = load(worker_spec(folder, "reference", **SIZES))
    pool = runner.loaded.caches.layers[1].pool._pool
    run(runner, 1, 0, WINDOW_PAGES)
    pool[WINDOW_PAGES[7]] = torch.nan
    assert run(runner, 2, 40, WINDOW_PAGES[5:]).fault == "non-finite logits"
    assert run(runner, 3, 0, WINDOW_PAGES[7:8], end=1).tokens
    assert pool[WINDOW_PAGES[7]].isfinite().all()


def test_a_row_must_have_the_pages_of_its_window(folder):
    runner = load(worker_spec(folder, "reference", **SIZES))
    for start, pages, words in (
        (0, (), "0 window pages beside 11"),
        (39, WINDOW_PAGES[5:], "6 window pages beside 11"),
        (0, (0, *WINDOW_PAGES), "12 window pages beside 11"),
        (0, (12, *WINDOW_PAGES[1:]), "outside the pool of 12"),
    ):
        with pytest.raises(InvariantError, match=words):
            run(runner, 1, start, pages)
