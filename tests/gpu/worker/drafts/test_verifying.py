"""A drafter that knows the answer, and spoils it where the test says."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ninelives.errors import InvariantError
from ninelives.messages.steps import Plan, Row, RowResult, Sampling
from ninelives.specs.speculation import Speculation
from tests.gpu.worker.driving import Host, Request, random_tokens
from tests.support.tiny import write_tiny, write_weights

K = 4
NGRAM = Speculation(method="ngram", drafts=K)
PENALISED = Sampling(
    seed=5, logprobs=2, repetition_penalty=1.3, frequency_penalty=0.7, allowed_token_ids=(30, 31, 32, 33)
)
WRONG = 9


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("hybrid"), "qwen3_5_moe", dtype="bfloat16")


def verify(host, log, *right_counts):
    """Run a step in which each request, given with a count, has so many right drafts."""
    loaded = host.runner.loaded
    for request, count in right_counts:
        end, seat = len(request.tokens), host.runner._leases[request.lease].seat
        drafts = (log[end : end + count] + [WRONG] * K)[:K]
        loaded.kernels.write(loaded.buffers.leases.tokens[seat, end:], np.array(drafts, np.int32))
    return host.step([request for request, _ in right_counts], drafts=K)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("sampling", [Sampling(temperature=0, logprobs=2), PENALISED])
def test_none_to_all_accepted_leave_the_same_log_and_snapshots(hybrid, backend, sampling):
    dtype = "bfloat16" if backend == "cpu" else "float32"
    host = Host(hybrid, backend, speculation=NGRAM, page_size=4, num_pages=256, dtype=dtype)
    plain, drafted = (Request(random_tokens(5), sampling, save_at=saves) for saves in ((), range(8, 35, 3)))
    host.generate([plain], 31)
    counts = [*range(K + 1), *range(K, -1, -1)]
    host.step([drafted])
    assert [len(verify(host, plain.tokens, (drafted, count))[0].tokens) - 1 for count in counts] == counts
    assert drafted.tokens == plain.tokens
    if backend == "cpu":
        assert drafted.scores == plain.scores
    for at, slot in drafted.saved.items():
        pages = drafted.pages[: at // 4 + 1]
        resumed = Request(plain.tokens[: at + 1], sampling, 5, computed=at, pages=pages, snapshot=slot)
        (score,) = host.step([resumed])[0].scores
        assert score.logprob == pytest.approx(
            plain.scores[at + 1].logprob, abs=0 if backend == "cpu" else 1e-4
        )


def test_a_draft_that_is_not_finite_has_only_its_own_row_computed_again(tmp_path):
    tensors = load_file(write_tiny(tmp_path, "qwen3_5_moe") / "model.safetensors")
    tensors["model.language_model.embed_tokens.weight"][WRONG] = torch.nan
    write_weights(tmp_path, {name: tensor.clone() for name, tensor in tensors.items()}, 1)
    host = Host(tmp_path, speculation=NGRAM)
    plain, poisoned, sound = (Request(random_tokens(5), PENALISED) for _ in range(3))
    host.generate([plain], 12)
    host.step([poisoned, sound])
    failed, verified = verify(host, plain.tokens, (poisoned, 2), (sound, K))
    assert (failed, len(verified.tokens)) == (RowResult(fault="draft failed"), K + 1)
    resumed = Request(poisoned.tokens, PENALISED, poisoned.prompt_length, scores=poisoned.scores)
    host.generate([resumed, sound], 12)
    assert resumed.scores == sound.scores == plain.scores


def test_nothing_follows_an_accepted_stop_token(hybrid):
    host, plain = Host(hybrid, speculation=NGRAM), Request(random_tokens(5), Sampling(seed=1))
    host.generate([plain], 6)
    stopping = Request(random_tokens(5), Sampling(seed=1, stop_token_ids=(plain.output[2],)))
    host.step([stopping])
    assert len(verify(host, plain.tokens, (stopping, K))[0].tokens) == 2
    assert host.step([stopping], drafts=K) == [RowResult()]


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        (Row(0, 3, 4, (), slack=1), "its last row ended at 5"),
        (Row(0, 5, 6, (), drafts=K), "too few for 10 positions"),
        (Row(0, 5, 6, (1,), drafts=K + 1), "above the limit of 4"),
        (Row(0, 4, 5, (), ((5, 1),), slack=1), "do not rise"),
    ],
)
def test_a_row_that_cannot_be_right_is_refused(hybrid, row, complaint):
    host = Host(hybrid, speculation=NGRAM, page_size=8)
    host.step([Request(random_tokens(5))])
    with pytest.raises(InvariantError, match=complaint):
        host.runner.execute(Plan(0, 0, [], [], [row]))
