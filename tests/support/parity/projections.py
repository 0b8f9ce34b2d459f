"""Cases for projections and experts."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ninelives.kernels.projections import Expert, Routing
from ninelives.specs.model import Activation, Scoring
from ninelives.weights.quantised import Quantised
from tests.support.parity.trial import Backend, Case, Trial, bound
from tests.support.parity.weights import Held, stored, weight


def _projections(
    trial: Trial,
    forms: Sequence[str],
    in_features: int,
    out_features: int,
    group: int,
    heights: Sequence[int],
) -> None:
    weights = [weight(trial, form, out_features, in_features, group) for form in forms]
    biases = [stored(trial, trial.noise(out_features)) for _ in forms]

    def compare(rows: int) -> None:
        x, add = trial.noise(rows, in_features), trial.noise(rows, len(forms) * out_features)
        trial.agree(f"linear of {rows}", lambda k: k.linear(weights, biases)(k.upload(x), k.upload(add)))
        trial.agree(f"glu of {rows}", lambda k: k.glu(weights[:2], [], "silu")(k.upload(x)))

    for rows in heights:
        compare(rows)
    row = trial.noise(1, in_features)
    trial.agree("bare linear", lambda k: k.linear(weights, [])(k.upload(row)))
    trial.agree("biased glu", lambda k: k.glu(weights[:2], biases[:2], "silu")(k.upload(row)))
    trial.agree("gelu", lambda k: k.glu(weights[:2], [], "gelu_tanh")(k.upload(row)))


def _lookup(trial: Trial) -> None:
    one = weight(trial, "narrow", 21, 37)
    tokens = np.array([20, -1, 3, -2, 0], np.int32)
    trial.agree("lookup", lambda k: k.linear([one], []).lookup(k.ids(k.send(tokens))))


def _every_fp8_code(trial: Trial) -> None:
    numbers = np.array([code if code & 127 != 127 else 0 for code in range(256)], np.uint8).reshape(16, 16)
    codes, scales = Held(Path(), 0, (16, 16), "float8_e4m3fn", numbers), stored(trial, np.ones((1, 1)))
    one = Quantised(name="", code_type="fp8", codes=codes, scales=scales, group_size=16, block_rows=128)
    identity = np.eye(16, dtype=np.float32)
    trial.same("codes", *trial.both(lambda k: k.download(k.linear([one], [])(k.upload(identity))).tolist()))


def _experts(
    trial: Trial,
    forms: Sequence[str],
    rows: int,
    count: int,
    top_k: int,
    held: range | None = None,
    scoring: Scoring = "softmax",
    activation: Activation = "silu",
) -> None:
    hidden, out_features, held = 160 if "w8a8" in forms else 136, 96, held or range(count)
    shapes = [(out_features, hidden), (out_features, hidden), (hidden, out_features)]
    experts = [
        Expert(*(weight(trial, forms[at % len(forms)], *shape, 32) for shape in shapes)) for at in held
    ]
    # No two logits of a row are equal, since backends may break a tie as they like.
    logits = trial.rng.permuted(np.tile(np.arange(count, dtype=np.float32) / 4, (rows, 1)), axis=1)
    inputs = [trial.noise(rows, hidden), logits, trial.noise(rows, hidden, spread=0.2)]
    routing = Routing(top_k, scoring, renormalise=count % 2 == 0)

    def mix(kernels: Backend) -> object:
        return kernels.experts(experts, routing, activation, held.start)(*map(kernels.upload, inputs))

    trial.agree("experts", mix)
    if len(held) == count and rows < 8:
        logits[0, -1] = np.nan
        trial.same("rows after a NaN", *trial.both(lambda k: np.isfinite(k.download(mix(k))).all(1).tolist()))


_PROJECTIONS = {
    "plain": (["plain", "plain"], 37, 33, 0, [1, 13]),
    "narrow": (["narrow", "narrow"], 301, 47, 0, [1, 35]),
    "fp8": (["fp8", "fp8"], 392, 70, 128, [3, 20, 50, 140]),
    "fp8 in split inputs": (["fp8", "fp8"], 1104, 24, 128, [2]),
    "fp8 in odd groups": (["fp8", "fp8"], 70, 9, 20, [5, 140]),
    "fp8 in many rows": (["fp8", "fp8"], 16, 5, 128, [1030]),
    "w8a8": (["w8a8", "w8a8"], 384, 70, 128, [3, 20, 140]),
    "w8a8 in split inputs": (["w8a8", "w8a8"], 1152, 24, 128, [2]),
    "w8a8 beside other formats": (["w8a8", "plain", "fp8"], 96, 11, 32, [5]),
    "int4": (["int4", "int4"], 392, 70, 128, [3, 20, 50, 140]),
    "int4 in one group": (["asymmetric", "asymmetric"], 1104, 17, -1, [2]),
    "int4 in small groups": (["asymmetric", "asymmetric"], 96, 33, 16, [5]),
    "int4 in odd groups": (["asymmetric", "int4"], 104, 1, 24, [5]),
    "int4 in blocks of outputs": (["blocks", "blocks"], 64, 21, 32, [2]),
    "act-order": (["act-order", "sliced act-order"], 200, 33, 64, [1, 20]),
    "mixed formats": (["fp8", "plain", "int4", "int4"], 8, 11, 128, [4]),
}

_EXPERTS = {
    "for one token": (["plain"], 1, 37, 3),
    "in fp8": (["fp8"], 2, 6, 2),
    "in w8a8": (["w8a8"], 9, 4, 2),
    "in w8a8, of one rank for one token": (["w8a8"], 1, 8, 5, range(3, 7)),
    "in int4": (["int4"], 7, 4, 2),
    "in act-order": (["act-order", "sliced act-order"], 5, 3, 3),
    "of mixed formats": (["narrow", "fp8", "asymmetric"], 20, 4, 1),
    "for many tokens": (["plain"], 140, 2, 2),
    "of one rank": (["fp8"], 9, 8, 2, range(3, 5)),
    "of one rank for one token": (["plain"], 1, 8, 5, range(3, 7)),
    "by sigmoid": (["plain"], 2, 5, 3, None, "sigmoid"),
    "by renormalised sigmoid, with gelu": (["fp8", "act-order"], 5, 4, 2, None, "sigmoid", "gelu_tanh"),
}
CASES: dict[str, Case] = {
    "lookup": _lookup,
    "every fp8 code": _every_fp8_code,
    **{f"projections: {name}": bound(_projections, *sizes) for name, sizes in _PROJECTIONS.items()},
    **{f"experts {name}": bound(_experts, *sizes) for name, sizes in _EXPERTS.items()},
}
