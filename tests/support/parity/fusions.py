"""Cases for chains of operations that a backend may run as one launch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ninelives.kernels.interface import AttentionOptions
from ninelives.selfcheck.batches import Span
from tests.support.parity.pools import Caches, count_rows
from tests.support.parity.trial import Backend, Case, Trial, bound
from tests.support.parity.weights import stored, weight


def _residual_and_norm(trial: Trial, form: str, width: int) -> None:
    x, residual, gains = trial.noise(3, 40), trial.noise(3, width), trial.noise(width)
    one = weight(trial, form, width, 40)

    def chain(k: Backend) -> Any:
        total = k.linear([one], [])(k.upload(x), k.upload(residual))
        return k.join(k.rms_norm(gains, 0.01)(total), total)

    trial.agree("a norm, and the sum before it", chain)


def _gated_attention(
    trial: Trial, heads: int, kv_heads: int, dim: int, rotary: int
) -> Callable[[Backend], Any]:
    """A prompt beside a decoding row whose keys are split, as Qwen3.5 runs them."""
    caches = Caches(trial, 5, heads, kv_heads, dim)
    one, other = caches.pages
    caches.write([Span(0, 140, one)])
    spans = [Span(140, 141, one), Span(0, 18, other)]
    projected, gains = (
        trial.noise(count_rows(spans), caches.width + heads * dim),
        trial.noise(heads + kv_heads, dim),
    )
    columns, angles = trial.rng.permutation(projected.shape[1]), trial.noise(141, rotary // 2)

    def chain(k: Backend) -> Any:
        batch, x, table = (
            caches.plan(k, spans),
            k.upload(projected),
            k.send(np.hstack([np.cos(angles), np.sin(angles)])),
        )
        qkv = k.head_norm(gains, 0.01)(k.columns(x, columns[: caches.width]))
        qkv = k.rope(qkv, batch.positions, table, heads + kv_heads, dim)
        y = caches.of[k].attend(batch, 1, qkv, AttentionOptions(scale=caches.scale))
        return k.sigmoid_gate(y, k.columns(x, columns[caches.width :]))

    return chain


def _attention_block(trial: Trial, *sizes: int) -> None:
    trial.agree("gated attention", _gated_attention(trial, *sizes))


def _quantised_by_its_producer(trial: Trial) -> None:
    """A rounding that falls the other way would move an FP8 code, so the backend is its own oracle here."""
    k, x, gains = trial.kernels, trial.noise(5, 192), trial.noise(192)
    halves, biases = [weight(trial, "plain", 192, 192) for _ in range(2)], [stored(trial, gains)] * 2
    producers: dict[str, Callable[[Backend], Any]] = {
        "a norm": lambda k: k.rms_norm(gains, 0.01)(k.upload(x)),
        "a gate": lambda k: k.sigmoid_gate(k.upload(x), k.upload(x[:, :1])),
        "an activation": lambda k: k.glu(halves, biases, "silu")(k.upload(x)),
        "attention": _gated_attention(trial, 3, 1, 64, 16),
    }
    with trial.poisoned():
        project = k.linear([weight(trial, "w8a8", 9, 192, 32)], [])
        for name, produce in producers.items():
            apart = k.download(project(k.upload(k.download(produce(k)))))
            trial.same(f"inputs from {name}", k.download(project(produce(k))).tolist(), apart.tolist())


def _inputs_at_the_extremes(trial: Trial) -> None:
    x, one = trial.noise(4, 64), weight(trial, "w8a8", 7, 64, 32)
    x[0], x[1, 3], x[2, 40] = 0, np.nan, np.inf
    ours, expected = trial.both(lambda k: k.download(k.linear([one], [])(k.upload(x))))
    trial.same("finite rows", np.isfinite(ours).all(1).tolist(), [True, False, False, True])
    trial.close("the finite rows", ours[[0, 3]], expected[[0, 3]])


CASES: dict[str, Case] = {
    **{f"residual and norm after {form}": bound(_residual_and_norm, form, 37) for form in ("plain", "int4")},
    **{
        f"attention block {sizes}": bound(_attention_block, *sizes)
        for sizes in ((3, 1, 22, 6), (4, 2, 16, 16))
    },
    "w8a8 inputs from their producers": _quantised_by_its_producer,
    "w8a8 inputs at the extremes": _inputs_at_the_extremes,
}
