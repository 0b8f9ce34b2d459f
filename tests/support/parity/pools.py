"""Cases for attention and Gated DeltaNet, over several steps, in pools that start full of NaN."""

from collections.abc import Mapping, Sequence

import numpy as np

from ninelives.kernels.batch import ForwardBatch, Ints
from ninelives.kernels.interface import AttentionOptions, CacheShape, DeltaWeights, Floats
from ninelives.selfcheck.batches import Span
from ninelives.specs.model import RecurrentSpec
from tests.support.parity.trial import Backend, Case, Trial, bound, open_batches

_LENGTH = 300  # of each of two leases
_DRAFTS = 4


def count_rows(spans: Sequence[Span]) -> int:
    return sum(span.end - span.start for span in spans)


class Caches:
    """A cache on each backend, with the pages of two leases."""

    def __init__(self, trial: Trial, page_size: int, heads: int, kv_heads: int, head_dim: int) -> None:
        count = -(-_LENGTH // page_size)
        sizes = {"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": head_dim, "page_size": page_size}
        shape = CacheShape(num_layers=2, num_pages=2 * count, dtype=trial.dtype, **sizes)
        self.trial = trial
        self.width = (heads + 2 * kv_heads) * head_dim
        self.pages = trial.rng.permutation(2 * count).reshape(2, count)
        self.scale = head_dim**-0.5
        self.of = {kernels: kernels.kv_cache(shape) for kernels in trial.backends}
        self.batches = {k: open_batches(k, page_size=page_size, drafts=_DRAFTS) for k in trial.backends}

    def plan(self, kernels: Backend, spans: Sequence[Span]) -> ForwardBatch:
        self.of[kernels].plan(batch := self.batches[kernels].make(spans))
        return batch

    def write(self, spans: Sequence[Span], spread: float = 1.0) -> None:
        qkv = self.trial.noise(count_rows(spans), self.width, spread=spread)
        self.trial.both(
            lambda k: self.of[k].store(self.plan(k, spans), 1, k.upload(qkv), AttentionOptions(scale=1))
        )

    def attend(self, spans: Sequence[Span], gain: float = 1.0, *, skip_first: bool = False) -> None:
        """`gain` multiplies the usual scale."""
        qkv, scale = self.trial.noise(count_rows(spans), self.width), gain * self.scale
        self.trial.agree(
            f"attention at {[(span.start, span.end) for span in spans]}",
            lambda k: self.of[k].attend(
                self.plan(k, spans), 1, k.upload(qkv), AttentionOptions(scale=scale, skip_first=skip_first)
            ),
        )


def _attention(trial: Trial, *sizes: int) -> None:
    caches = Caches(trial, *sizes)
    one, other = caches.pages
    caches.write([Span(0, 4, one), Span(0, 41, other)], np.nan)
    caches.attend([Span(0, 1, one), Span(0, 37, other)])
    caches.attend([Span(37, 38, other), Span(1, 3, one)])


def scaled_attention(trial: Trial, *sizes: int) -> None:
    caches = Caches(trial, *sizes)
    one, other = caches.pages
    caches.attend([Span(0, 3, one), Span(0, 20, other)], 0.3)
    caches.attend([Span(20, 23, other, drafts=2), Span(3, 4, one)], 1.7)


def long_contexts(trial: Trial, *sizes: int) -> None:
    caches = Caches(trial, *sizes)
    one, other = caches.pages
    caches.write([Span(0, 1, one), Span(270, _LENGTH, one), Span(0, 1, other)], np.nan)
    caches.write([Span(1, 270, one)])
    caches.attend([Span(270, 271, one), Span(1, 2, other)], skip_first=True)
    caches.attend([Span(126, 131, one)], skip_first=True)  # its first tokens see nothing of the last split
    caches.attend([Span(271, 290, one)], skip_first=True)
    trial.both(lambda k: caches.of[k].zero(one[:2].tolist()))
    caches.attend([Span(290, 291, one)])


class States:
    """A state pool on each backend, of two layers."""

    def __init__(self, trial: Trial, key_heads: int, heads: int, key_dim: int, dim: int, taps: int) -> None:
        shape = RecurrentSpec(
            layers=(0, 1), key_heads=key_heads, value_heads=heads, key_dim=key_dim, value_dim=dim, taps=taps
        )
        # Some heads forget slowly, so that a wrong state still shows many tokens later.
        rates = np.geomspace(0.01, 1, heads, dtype=np.float32)
        small = [
            {
                "taps": trial.noise(taps, shape.channels, spread=0.5),
                "decay": np.stack([rates, trial.noise(heads)]),
                "gain": 1 + trial.noise(1, dim, spread=0.2),
            }
            for _ in shape.layers
        ]
        backends = trial.backends
        self.trial = trial
        self.width = shape.channels + shape.value_width + 2 * heads
        self.of = {kernels: kernels.state_pool(shape, 6, trial.dtype) for kernels in backends}
        self.batches = {k: open_batches(k, drafts=_DRAFTS, has_saves=True) for k in backends}
        self.weights = {
            k: [DeltaWeights(eps=0.01, **{name: k.upload(one[name]) for name in one}) for one in small]
            for k in backends
        }

    def initialise(self, sources: Mapping[int, int]) -> None:
        self.trial.both(lambda k: self.of[k].initialise(sources))

    def recur(
        self, spans: Sequence[Span], layers: int = 2, spread: float = 1.0, accepted: Sequence[int] = ()
    ) -> None:
        """Run the last `layers` layers. Then commit so many `accepted` drafts of each row."""
        inputs = {
            layer: self.trial.noise(count_rows(spans), self.width, spread=spread)
            for layer in range(2 - layers, 2)
        }

        def run(k: Backend) -> Floats:
            pool, weights = self.of[k], self.weights[k]
            pool.plan(batch := self.batches[k].make(spans))
            results = [
                k.download(pool.recur(batch, at, weights[at], k.upload(x))) for at, x in inputs.items()
            ]
            if accepted:
                k.write(batch.outputs.sampled, picks_accepting(spans, accepted))
                k.accept(batch)
                pool.commit(batch)
            return np.stack(results)

        ours, expected = self.trial.both(run)
        if not np.isnan(spread):
            self.trial.close_rows(
                f"recurrence at {[(span.start, span.end) for span in spans]}", ours, expected
            )


def in_slot(start: int, end: int, slot: int, *saves: tuple[int, int]) -> Span:
    return Span(start, end, slot=slot, saves=saves)


def drafted(start: int, end: int, slot: int, *saves: tuple[int, int]) -> Span:
    return Span(start, end, slot=slot, saves=saves, drafts=end - start - 1)


def picks_accepting(spans: Sequence[Span], accepted: Sequence[int]) -> Ints:
    """Every draft is token 0."""
    rows = zip(spans, accepted, strict=True)
    return np.array([at >= count for span, count in rows for at in range(1 + span.drafts)], np.int32)


def _short_spans(trial: Trial, *sizes: int) -> None:
    states = States(trial, *sizes)
    states.recur([in_slot(0, 1, 0, (1, 2)), in_slot(0, 1, 1, (1, 3))], 1, np.nan)
    states.initialise({0: -1, 1: -1})
    states.recur([in_slot(0, 1, 0), in_slot(0, 6, 1, (2, 2), (6, 3))], 1)
    states.initialise({1: 2, 2: 1})
    states.recur([in_slot(6, 7, 3), in_slot(2, 3, 1), in_slot(1, 3, 0), in_slot(6, 7, 2)], 1)


def _long_spans(trial: Trial, *sizes: int) -> None:
    states = States(trial, *sizes)
    states.initialise({0: -1, 1: -1, 5: -1})
    states.recur([in_slot(0, 2, 5), in_slot(0, 143, 1, (3, 2), (141, 3)), in_slot(0, 65, 0, (65, 4))], 1)
    states.recur([*(in_slot(0, 1, slot) for slot in (0, 1, 2, 4)), in_slot(141, 210, 3)], 1)


def _drafts(trial: Trial, *sizes: int) -> None:
    states = States(trial, *sizes)
    states.initialise(dict.fromkeys(range(6), -1))
    states.recur([in_slot(0, 2, 0), in_slot(0, 1, 2)])
    spans = [drafted(2, 5, 0, (3, 4), (5, 5)), in_slot(0, 1, 1), drafted(1, 3, 2), drafted(0, 5, 3)]
    states.recur(spans, accepted=[1, 0, 0, 4])  # slot 5 was for a draft that is rejected
    states.recur([in_slot(0, 1, slot) for slot in range(6)])


def _drafts_beside_a_prompt(trial: Trial, *sizes: int) -> None:
    states = States(trial, *sizes)
    states.initialise(dict.fromkeys(range(2), -1))
    states.recur([in_slot(0, 70, 0, (68, 2)), drafted(0, 3, 1, (2, 3))], accepted=[0, 1])
    states.recur([in_slot(0, 1, slot) for slot in range(4)])


# Page size, heads, KV heads, head width.
_CACHES = [(1, 1, 1, 2), (5, 7, 1, 22), (17, 4, 2, 130), (16, 8, 2, 128), (16, 8, 1, 256)]
# Key heads, value heads, their widths, taps.
_SMALLEST, _RAGGED, _PUBLISHED = (1, 1, 1, 1, 1), (2, 4, 21, 37, 4), (1, 2, 128, 128, 4)
CASES: dict[str, Case] = {
    **{f"attention {sizes}": bound(_attention, *sizes) for sizes in _CACHES},
    "attention with another scale": bound(scaled_attention, 5, 4, 2, 22),
    **{f"long contexts {sizes}": bound(long_contexts, *sizes) for sizes in _CACHES[1::2]},
    **{
        f"short spans {sizes}": bound(_short_spans, *sizes) for sizes in (_SMALLEST, _RAGGED, (1, 1, 8, 3, 7))
    },
    **{f"long spans {sizes}": bound(_long_spans, *sizes) for sizes in (_RAGGED, _PUBLISHED)},
    **{f"drafts {sizes}": bound(_drafts, *sizes) for sizes in ((1, 2, 5, 9, 3), _PUBLISHED)},
    "drafts beside a prompt": bound(_drafts_beside_a_prompt, 1, 2, 5, 9, 3),
}
