"""Runs each operation on a backend and on the reference, with one rank's shapes and a few ragged rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from ninelives.errors import InvariantError
from ninelives.kernels.compare import require_close
from ninelives.kernels.draw import SamplingRow, noise_key
from ninelives.kernels.interface import CacheShape, DeltaWeights, Floats, Kernels, Span
from ninelives.kernels.triton.staging import Padding
from ninelives.selfcheck import projections, tasks
from ninelives.selfcheck.noise import ROWS, Case, Results, noise
from ninelives.specs.device import is_on_cuda
from ninelives.specs.worker import WorkerSpec

UNPADDED = 0
_NO_PAGES = np.empty(0, np.int64)


def check(operation: str, spec: WorkerSpec, kernels: Kernels[Any], reference: Kernels[Any]) -> None:
    """Raises Disagreement, or whatever the kernel raises. Ranks of equal shapes are checked once."""
    # The reference holds no int8, and rounding to that costs about as much as rounding to bfloat16.
    is_rounded = spec.model.holds_int8 and ("matmul" in operation or operation == "experts")
    case = _CASES[operation]
    for rank in {rank.local: rank for rank in reversed(spec.each_rank())}.values():
        with kernels.guard():
            for ours, expected in zip(case(kernels, rank), case(reference, rank), strict=True):
                if not np.isfinite(expected).all():
                    raise InvariantError("the reference's result is not finite")
                require_close(ours, expected, "bfloat16" if is_rounded else spec.dtype)


def _gains(*shape: int) -> Floats:
    return noise(*shape, spread=0.25) + np.float32(1)


def _rows(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    values, places = noise(ROWS, spec.local.hidden_size), np.array([ROWS - 1, 0, 7])
    x, target = kernels.upload(values), kernels.upload(-values)
    kernels.put(target, places, kernels.take(x, places[::-1].copy()))
    yield kernels.download(kernels.join(target, kernels.columns(x, np.arange(values.shape[1])[::-2].copy())))
    values[3, -1] = np.inf
    yield kernels.finite(kernels.upload(values))()
    yield np.array(kernels.read(kernels.ids(places))())


def _norm(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    width = spec.local.hidden_size
    norm = kernels.rms_norm(_gains(width), spec.local.norm_eps)
    yield kernels.download(norm(kernels.upload(noise(ROWS, width, spread=4))))


def _head_norm(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    model = spec.local
    norm = kernels.head_norm(_gains(model.num_heads + model.num_kv_heads, model.head_dim), model.norm_eps)
    yield kernels.download(norm(kernels.upload(noise(ROWS, _qkv_width(spec), spread=2))))


def _gate(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    model = spec.local
    width = model.num_heads * model.head_dim
    for own, gates in ((width, width), (model.experts.shared_width or width, 1)):
        inputs = (noise(ROWS, own), noise(ROWS, gates, seed=1, spread=2))
        yield kernels.download(kernels.sigmoid_gate(*map(kernels.upload, inputs)))


def _rope(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    model = spec.local
    angles, heads = noise(3, model.rotary_dim // 2, spread=3), model.num_heads + model.num_kv_heads
    for longest in (UNPADDED, 1):
        with _staging(kernels, spec, longest) as hold:
            x = hold("x", noise(3, _qkv_width(spec)))
            rotate = kernels.rope(np.cos(angles), np.sin(angles), heads, model.head_dim)
        yield kernels.download(rotate(x))[:3]


def _attention(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    model, long = spec.local, 1100 if is_on_cuda(spec.kernels) else 40
    count, width = 2 * -(-(long + 12) // spec.page_size), _qkv_width(spec)
    sizes = {name: getattr(model, name) for name in ("num_heads", "num_kv_heads", "head_dim")}
    cache = kernels.kv_cache(
        CacheShape(num_layers=2, page_size=spec.page_size, num_pages=count, dtype=spec.dtype, **sizes)
    )
    pages, cells = np.random.default_rng(0).permutation(count), count * spec.page_size
    poison = np.full((cells, width), np.nan, np.float32)  # what lies past a span must never reach a result
    cache.writer([Span(0, cells, pages)])(1, kernels.upload(poison))
    spans = [Span(0, 0, half) for half in np.split(pages, 2)]

    def step(*counts: int, longest: int = UNPADDED, skip_first: bool = False) -> Floats:
        spans[:] = [Span(one.end, one.end + new, one.pages) for one, new in zip(spans, counts, strict=True)]
        with _staging(kernels, spec, longest) as hold:
            qkv = hold("x", noise(sum(counts), width, seed=spans[0].end))
            attend = cache.attention(spans, skip_first=skip_first)
        return kernels.download(attend(1, qkv))[: sum(counts)]

    yield from (step(1, long), step(3, 1), step(1, 1), step(1, 1, longest=1), step(1, 2, longest=2))
    if model.loads_mtp:
        yield step(1, 1, skip_first=True)


def _recurrence(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    shape, long = replace(spec.local.recurrent, layers=(0, 1)), 300 if is_on_cuda(spec.kernels) else 40
    pool, saved = kernels.state_pool(shape, 4, spec.dtype), long // 32 * 16
    # The state is slow to fade, so that a wrong one shows, and the norm does not blow up a tiny result.
    weights = DeltaWeights(
        taps=kernels.upload(noise(shape.taps, shape.channels, spread=0.5)),
        decay=kernels.upload(abs(noise(2, shape.value_heads, spread=0.06))),
        gain=kernels.upload(_gains(1, shape.value_dim)),
        eps=1e-3,
    )
    span, width = partial(Span, pages=_NO_PAGES), shape.channels + shape.value_width + 2 * shape.value_heads

    def step(*spans: Span, longest: int = UNPADDED) -> Floats:
        rows = sum(one.end - one.start for one in spans)
        with _staging(kernels, spec, longest) as hold:
            inputs = [
                hold(f"x{layer}", noise(rows, width, seed=2 * spans[0].end + layer)) for layer in (0, 1)
            ]
            recur = pool.recurrence(spans)
        return np.vstack(
            [kernels.download(recur(layer, weights, x))[:rows] for layer, x in enumerate(inputs)]
        )

    pool.initialise({0: -1, 1: -1})
    yield step(span(0, 1, slot=0), span(0, long, slot=1, saves=[(saved, 2)]))
    pool.initialise({3: 2})
    yield step(span(1, 2, slot=0), span(saved, saved + 5, slot=3), span(long, long + 1, slot=1))
    for start, longest in ((2, UNPADDED), (3, 2)):
        yield step(span(start, start + 2, slot=0, is_tentative=True), longest=longest)
        pool.commit([span(start, start + 1, slot=0)])
    yield step(span(4, 5, slot=0), span(long + 1, long + 2, slot=1), longest=1)


def _sampling(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    vocab = spec.model.vocab_size
    some = np.arange(0, vocab, 3)
    mask = np.random.default_rng(0).integers(-(2**31), 2**31, -(-vocab // 32)).astype(np.int32)
    options: list[dict[str, Any]] = [
        {"temperature": 0.0},
        {"temperature": 0.7},
        {"top_k": min(5, vocab - 1), "temperature": 2.0},
        {"top_p": 0.6, "min_p": 0.02},
        {"repetition": 1.5, "presence": 1.0, "frequency": 0.5, "seen_ids": some, "seen_counts": some % 4},
        {"allowed": some, "bias_ids": some[:4], "bias": np.arange(4.0)[: len(some)]},
        {"mask": mask, "banned": some},
        {},
    ]
    values = noise(len(options), vocab, spread=4)
    values[-1, -1] = np.nan
    logits = kernels.upload(values)
    tokens = kernels.sample(
        logits, [SamplingRow(key=noise_key(row, 1), **own) for row, own in enumerate(options)]
    )
    yield np.array(kernels.read(tokens)())
    scores = kernels.score(logits, tokens, np.full(len(options), min(3, vocab)))()
    yield np.array([[score.rank, *score.top_ids] for score in scores if score])
    yield np.array([[score.logprob, *score.top_logprobs] for score in scores if score])


@contextmanager
def _staging(kernels: Any, spec: WorkerSpec, longest: int) -> Iterator[Callable[[str, Floats], Any]]:
    """Yield an upload for a step's rows. A worker with graphs pads the step, to spans of `longest` tokens."""
    stager = getattr(kernels, "stager", None)
    if longest == UNPADDED or stager is None or not spec.device.graph_sizes:
        yield lambda name, values: kernels.upload(values)
        return
    with stager.padded(Padding(tokens=4, spans=4, span_tokens=longest, length=max(spec.max_length, 2048))):
        yield lambda name, values: stager.hold(name, kernels.upload(values))


def _qkv_width(spec: WorkerSpec) -> int:
    model = spec.local
    return (model.num_heads + 2 * model.num_kv_heads) * model.head_dim


_CASES: dict[str, Case] = {
    tasks.ROWS: _rows,
    **projections.CASES,
    "norm": _norm,
    "q/k norm": _head_norm,
    "rope": _rope,
    "attention": _attention,
    "gate": _gate,
    "recurrence": _recurrence,
    "sampling": _sampling,
}
