"""LoRA's products, alone and as the addend of the projections."""

import numpy as np

from ninelives.kernels.lora import LoraShape
from ninelives.weights.stored import narrow
from tests.support.parity.trial import Backend, Case, Trial, bound, ints
from tests.support.parity.weights import weight

SLOTS = [2, 2, -1, 0, 1, 1, *[0] * 14, 3, -1, 2]  # the last slot stays empty


def filled(trial: Trial, in_features: int, parts: tuple[int, ...], rank: int):
    """Each backend's. The slots differ in their ranks and their parts, and the first held larger factors."""
    shape = LoraShape(in_features, parts, 4, rank, trial.dtype)
    stacks, every = {k: k.lora(shape) for k in trial.backends}, range(len(parts))
    for slot, chosen, own in (
        (0, every, rank),
        (0, every[::-1], -(-rank // 2)),
        (1, every[-1:], 1),
        (2, every, rank),
    ):
        for stack in stacks.values():
            stack.clear(slot)
        for part in chosen:
            a = narrow(trial.noise(own, in_features, spread=in_features**-0.5), trial.dtype)
            b = narrow(trial.noise(parts[part], own, spread=own**-0.5), trial.dtype)
            for stack in stacks.values():
                stack.write(slot, part, a, b, 0.5 + part)
    return stacks


def products(trial: Trial, in_features: int, parts: tuple[int, ...], rank: int) -> None:
    stacks, count = filled(trial, in_features, parts, rank), len(SLOTS)
    x, add, ids = trial.noise(count, in_features), trial.noise(count, sum(parts)), np.arange(count) * 7
    ids = (ids % (in_features + 1) - 1).tolist()

    def apply(k: Backend, rows: slice = slice(None)):
        return k.download(stacks[k](k.upload(x[rows]), ints(k, SLOTS[rows]), k.upload(add[rows])))

    ours, expected = trial.both(apply)
    trial.close("the products", ours, expected)
    plain = np.isin(SLOTS, (-1, 3))
    trial.same("the rows with no factors", ours[plain].tolist(), add[plain].tolist())
    for row in (0, 4, 17):
        alone = apply(trial.kernels, slice(row, row + 1))
        trial.close("a row alone", alone, ours[row : row + 1])
    trial.agree("with no addend", lambda k: stacks[k](k.upload(x), ints(k, SLOTS)))
    trial.agree("a lookup", lambda k: stacks[k].lookup(k.ids(ints(k, ids)), ints(k, SLOTS), k.upload(add)))


def gated(trial: Trial, forms: tuple[str, str]) -> None:
    stacks, x = filled(trial, 128, (40, 40), 5), trial.noise(len(SLOTS), 128)
    weights = [weight(trial, form, 40, 128, 32) for form in forms]
    glus = {k: k.glu(weights, [], "silu") for k in trial.backends}
    ours, expected = trial.both(
        lambda k: k.download(glus[k](k.upload(x), stacks[k](k.upload(x), ints(k, SLOTS))))
    )
    trial.close("the activations", ours, expected)
    base, plain = (
        trial.kernels.download(glus[trial.kernels](trial.kernels.upload(x))),
        np.isin(SLOTS, (-1, 3)),
    )
    trial.same("the rows with no factors", ours[plain].tolist(), base[plain].tolist())


CASES: dict[str, Case] = {
    **{
        f"lora {sizes}": bound(products, *sizes)
        for sizes in ((1, (1,), 1), (75, (130, 9, 33), 19), (1100, (1030,), 8))
    },
    **{
        f"lora before a gate of {' and '.join(forms)}": bound(gated, forms)
        for forms in (("plain", "plain"), ("int4", "int4"), ("plain", "int4"))
    },
}
