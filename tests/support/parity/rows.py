"""Cases for the operations on single rows."""

import numpy as np

from tests.support.parity.trial import Backend, Case, Trial, bound


def _rowwise(trial: Trial, width: int) -> None:
    x, gates, angles = trial.noise(3, 6 * width), trial.noise(3, 6 * width, spread=50), trial.noise(3, width)
    gains, cos, sin = trial.noise(5, width), np.cos(angles), np.sin(angles)
    trial.agree("rms_norm", lambda k: k.rms_norm(gains[0], 0.01)(k.upload(x[:, :width])))
    trial.agree("head_norm", lambda k: k.head_norm(gains, 0.01)(k.upload(x)))
    trial.agree("rope", lambda k: k.rope(cos, sin, 3, 2 * width)(k.upload(x)))
    trial.agree("partial rope", lambda k: k.rope(cos, sin, 1, 3 * width)(k.upload(x)))
    trial.agree("sigmoid_gate", lambda k: k.sigmoid_gate(k.upload(x), k.upload(gates)))
    trial.agree("shared sigmoid_gate", lambda k: k.sigmoid_gate(k.upload(x), k.upload(angles[:, :1])))


def _selections(trial: Trial) -> None:
    x, rows = trial.noise(9, 1030), np.array([8, 0, 3])

    def put(kernels: Backend) -> object:
        kernels.put(target := kernels.upload(x), rows, kernels.upload(-x))
        return target

    trial.agree("columns", lambda k: k.columns(k.upload(x), np.arange(1030)[::-2].copy()))
    trial.agree("take", lambda k: k.take(k.upload(x), np.array([8, 0, 0, 7])))
    trial.agree("join", lambda k: k.join(k.upload(x), k.upload(x[:, :3])))
    trial.agree("put", put)
    trial.same("read", *trial.both(lambda k: k.read(k.ids(rows))()))
    x[[0, 2, 4], [0, 1023, 1029]] = np.nan, np.inf, -np.inf
    trial.same("finite", *trial.both(lambda k: k.finite(k.upload(x))().tolist()))


CASES: dict[str, Case] = {
    **{f"rows of {width}": bound(_rowwise, width) for width in (1, 17, 300)},
    "selections": _selections,
}
