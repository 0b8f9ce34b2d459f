"""A collective waits for the backend in the middle of a pass, which one rank never does."""

import numpy as np
import pytest

from ninelives.gpu.weights.loader import Loader
from tests.gpu.worker.driving import BACKENDS, Host, Request, random_tokens
from tests.support.tiny import write_tiny


@pytest.mark.parametrize("kernels", BACKENDS)
def test_what_was_staged_outlives_a_wait(tmp_path, monkeypatch, kernels):
    folder, litter = write_tiny(tmp_path, "qwen3_5"), []

    def scores():
        requests = [Request(random_tokens(length)) for length in (3, 40)]
        Host(folder, kernels).generate(requests, 2)
        return [request.scores for request in requests]

    def waiting(loader, part):
        def block(x, add):
            y = part(x, add)
            loader.kernels.download(y)
            litter.append(
                [np.zeros(size, np.int64) for size in range(1, 40) for _ in range(8)]
            )  # reuses memory
            return y

        return block

    expected = scores()
    monkeypatch.setattr(Loader, "summed", waiting)
    assert scores() == expected
