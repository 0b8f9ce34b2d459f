"""A miswired head only lowers acceptance, so its logits are compared with transformers' layers."""

import numpy as np
import pytest
from msgspec.structs import replace

from ninelives.kernels.interface import Eager
from ninelives.messages.steps import Sampling
from ninelives.specs.speculation import Speculation
from tests.gpu.worker.driving import BACKENDS, Host, Request, random_tokens
from tests.support.tiny import write_tiny
from tests.support.tiny_mtp import OracleHead, draft_logits
from tests.support.tiny_oracle import load_oracle

MTP = Speculation(method="mtp", drafts=3)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_draft_logits_match_transformers_cold_and_after_a_hit(kind, backend, tmp_path, monkeypatch):
    host, model = (
        Host(write_tiny(tmp_path, kind), backend, speculation=MTP, page_size=4),
        load_oracle(tmp_path),
    )
    head, kernels, seen, accepted = OracleHead(model, tmp_path), host.runner.loaded.kernels, [], set()
    sample = kernels.sample

    def spy(logits, batch, first):
        sample(logits, batch, first)
        seen.append((kernels.download(logits), kernels.fetch(batch.outputs.sampled).wait()[0].tolist()))

    def check(requests):
        for _ in range(4):
            logs = [list(request.tokens) for request in requests]
            seen.clear()
            accepted.update(len(result.tokens) - 1 for result in host.step(requests, drafts=3))
            for row, log in enumerate(logs):
                expected = draft_logits(model, head, log, [tokens[row] for _, tokens in seen[:3]])
                np.testing.assert_allclose([logits[row] for logits, _ in seen[:3]], expected, atol=1e-3)

    host.runner.stepper.replays = Eager()
    monkeypatch.setattr(kernels, "sample", spy)
    hot = Sampling(seed=1, temperature=2.5)
    donor = Request(random_tokens(21), hot, save_at=range(4, 60, 4))
    cold = [donor, Request([11], replace(hot, seed=2)), Request(random_tokens(2), replace(hot, seed=3))]
    host.generate(cold, 1, chunk=7)
    check(cold)
    # One hit in the prompt, and one on a snapshot that was taken among drafts.
    warm = [
        Request(
            [*donor.tokens[:at], 12],
            hot,
            computed=at,
            pages=donor.pages[: at // 4],
            snapshot=donor.saved[at],
        )
        for at in (12, 24)
    ]
    host.generate(warm, 1)
    check(warm)
    assert {0, 3} < accepted
