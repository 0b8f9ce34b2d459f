"""Cases for the operations on single rows."""

import numpy as np

from ninelives.kernels.draw import NON_FINITE
from ninelives.selfcheck.batches import Span, graph_shape
from tests.support.parity.trial import Backend, Case, Trial, bound, ints, open_batches


def _rowwise(trial: Trial, width: int) -> None:
    x, gates, angles = trial.noise(3, 6 * width), trial.noise(3, 6 * width, spread=50), trial.noise(3, width)
    gains, table = trial.noise(5, width), np.hstack([np.cos(angles), np.sin(angles)])
    trial.agree("rms_norm", lambda k: k.rms_norm(gains[0], 0.01)(k.upload(x[:, :width])))
    trial.agree("head_norm", lambda k: k.head_norm(gains, 0.01)(k.upload(x)))
    trial.agree("rope", lambda k: k.rope(k.upload(x), ints(k, [2, -1, 1]), k.send(table), 3, 2 * width))
    trial.agree(
        "partial rope", lambda k: k.rope(k.upload(x), ints(k, [1, 2, 0]), k.send(table), 1, 3 * width)
    )
    trial.agree("sigmoid_gate", lambda k: k.sigmoid_gate(k.upload(x), k.upload(gates)))
    trial.agree("shared sigmoid_gate", lambda k: k.sigmoid_gate(k.upload(x), k.upload(angles[:, :1])))


def _selections(trial: Trial) -> None:
    x = trial.noise(9, 1030)

    def put(kernels: Backend) -> object:
        kernels.put(target := kernels.upload(x), ints(kernels, [8, 0, -1, 3]), kernels.upload(-x[:4]))
        return target

    trial.agree("columns", lambda k: k.columns(k.upload(x), np.arange(1030)[::-2].copy()))
    trial.agree("take", lambda k: k.take(k.upload(x), ints(k, [8, 0, 0, -1, 7])))
    trial.agree("join", lambda k: k.join(k.upload(x), k.upload(x[:, :3])))
    trial.agree("put", put)


def _non_finite(trial: Trial, padded_rows: int) -> None:
    """A row is flagged for any of its tokens and columns, and never for a token of padding."""
    counts = [1, 3, 1, 2, 3, 1]
    spans = [Span(0, count, drafts=(count - 1) * bool(padded_rows)) for count in counts]
    x = trial.noise(3 * padded_rows or sum(counts), 1030)
    x[[0, 2, 9], [0, 1023, 1029]], x[sum(counts) :] = (np.nan, np.inf, -np.inf), np.nan

    def flag(kernels: Backend) -> list[int]:
        batch = open_batches(kernels, drafts=2).make(
            spans, graph_shape(padded_rows, 2) if padded_rows else None
        )
        kernels.flag_non_finite(kernels.upload(x), batch)
        return kernels.fetch(batch.outputs.faults).wait()[0].tolist()

    expected = [NON_FINITE * (row in (0, 1, 4)) for row in range(padded_rows or len(counts))]
    trial.same("faults", trial.both(flag), (expected, expected))


CASES: dict[str, Case] = {
    **{f"rows of {width}": bound(_rowwise, width) for width in (1, 17, 300)},
    "selections": _selections,
    "rows that are not finite": bound(_non_finite, 0),
    "padded rows that are not finite": bound(_non_finite, 8),
}
