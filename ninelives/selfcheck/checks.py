"""Runs each operation on a backend and on the reference, with one rank's shapes and a few ragged rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ninelives.errors import InvariantError
from ninelives.kernels.compare import require_close
from ninelives.kernels.draw import SamplingRow, noise_key
from ninelives.kernels.interface import CacheShape, DeltaWeights, Floats, Kernels, Span
from ninelives.kernels.mixed import matmul_operation
from ninelives.kernels.triton.staging import Padding
from ninelives.selfcheck import tasks
from ninelives.selfcheck.shapes import Call, distinct_calls
from ninelives.specs.device import is_on_cuda
from ninelives.specs.worker import WorkerSpec

Results = Iterator[NDArray[Any]]
Case = Callable[[Kernels[Any], WorkerSpec], Results]

ROWS = 19
UNPADDED = 0
FEW_EXPERTS = 8  # at their real size; all of them are routed to at a small one
SMALL_WIDTH = 128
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


def _noise(*shape: int, seed: int = 0, spread: float = 1.0) -> Floats:
    """Every dtype holds these values, so both sides start from the same."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)
    values *= spread
    return (values.view(np.uint32) & 0xFFFF0000).view(np.float32)


def _gains(*shape: int) -> Floats:
    return _noise(*shape, spread=0.25) + np.float32(1)


def _heights(spec: WorkerSpec) -> tuple[int, ...]:
    """A GPU picks its tiles by the number of rows. These reach every height, of experts too."""
    return (1, 5, 11, ROWS, 50, 70, 300) if is_on_cuda(spec.kernels) else (1, ROWS)


def _rows(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    values, places = _noise(ROWS, spec.local.hidden_size), np.array([ROWS - 1, 0, 7])
    x, target = kernels.upload(values), kernels.upload(-values)
    kernels.put(target, places, kernels.take(x, places[::-1].copy()))
    yield kernels.download(kernels.join(target, kernels.columns(x, np.arange(values.shape[1])[::-2].copy())))
    values[3, -1] = np.inf
    yield kernels.finite(kernels.upload(values))()
    yield np.array(kernels.read(kernels.ids(places))())


def _matmuls(operation: str, kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    for call in distinct_calls(spec):
        if call.method == "experts" or matmul_operation(call.weights) != operation:
            continue
        project = getattr(kernels, call.method)(call.weights, *call.others)
        width, depth = sum(weight.shape[0] for weight in call.weights), call.weights[0].shape[1]
        for rows in _heights(spec):
            add = [kernels.upload(_noise(rows, width))] if call.method == "linear" and rows == ROWS else []
            yield kernels.download(project(kernels.upload(_noise(rows, depth, seed=1)), *add))
        if (
            operation == "matmul"
            and call.method == "linear"
            and len(call.weights) == 1
            and not call.others[0]
        ):
            yield kernels.download(project.lookup(kernels.ids(np.array([width - 1, 0, width // 2]))))


def _experts(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    shape = spec.model.experts
    for call in distinct_calls(spec):
        if call.method == "experts":
            few = call.weights[: max(FEW_EXPERTS, shape.per_token)]
            absent = min(shape.count - len(call.weights), len(few)) + max(shape.per_token - len(few), 0)
            yield from _route(kernels, spec, call._replace(weights=few), absent)
    if shape.count > FEW_EXPERTS:
        small = replace(spec.model, hidden_size=SMALL_WIDTH, experts=replace(shape, width=SMALL_WIDTH))
        calls = distinct_calls(replace(spec, model=small, rank=0, ranks=1, expert_parallel=False))
        yield from _route(kernels, spec, next(call for call in calls if call.method == "experts"), 0)


def _route(kernels: Kernels[Any], spec: WorkerSpec, call: Call, absent: int) -> Results:
    """`absent` experts are other ranks', and lie on both sides of those that are held."""
    per_token, renormalise, _ = call.others
    experts = kernels.experts(call.weights, per_token, renormalise, absent // 2)
    count, hidden = len(call.weights) + absent, call.weights[0].gate.shape[1]
    for rows in _heights(spec):
        # No two logits of a row tie, even in bfloat16, so both sides choose alike.
        logits = ((_noise(rows, count).argsort(1) - count // 2) / 4).astype(np.float32)
        # A sum that was much larger than the experts' part would hide an error in it.
        inputs = (_noise(rows, hidden, spread=2), logits, _noise(rows, hidden, seed=1, spread=0.06))
        yield kernels.download(experts(*map(kernels.upload, inputs)))


def _norm(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    width = spec.local.hidden_size
    norm = kernels.rms_norm(_gains(width), spec.local.norm_eps)
    yield kernels.download(norm(kernels.upload(_noise(ROWS, width, spread=4))))


def _head_norm(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    model = spec.local
    norm = kernels.head_norm(_gains(model.num_heads + model.num_kv_heads, model.head_dim), model.norm_eps)
    yield kernels.download(norm(kernels.upload(_noise(ROWS, _qkv_width(spec), spread=2))))


def _gate(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    model = spec.local
    width = model.num_heads * model.head_dim
    for own, gates in ((width, width), (model.experts.shared_width or width, 1)):
        inputs = (_noise(ROWS, own), _noise(ROWS, gates, seed=1, spread=2))
        yield kernels.download(kernels.sigmoid_gate(*map(kernels.upload, inputs)))


def _rope(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    model = spec.local
    angles, heads = _noise(3, model.rotary_dim // 2, spread=3), model.num_heads + model.num_kv_heads
    for longest in (UNPADDED, 1):
        with _staging(kernels, spec, longest) as hold:
            x = hold("x", _noise(3, _qkv_width(spec)))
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
            qkv = hold("x", _noise(sum(counts), width, seed=spans[0].end))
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
        taps=kernels.upload(_noise(shape.taps, shape.channels, spread=0.5)),
        decay=kernels.upload(abs(_noise(2, shape.value_heads, spread=0.06))),
        gain=kernels.upload(_gains(1, shape.value_dim)),
        eps=1e-3,
    )
    span, width = partial(Span, pages=_NO_PAGES), shape.channels + shape.value_width + 2 * shape.value_heads

    def step(*spans: Span, longest: int = UNPADDED) -> Floats:
        rows = sum(one.end - one.start for one in spans)
        with _staging(kernels, spec, longest) as hold:
            inputs = [
                hold(f"x{layer}", _noise(rows, width, seed=2 * spans[0].end + layer)) for layer in (0, 1)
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
    values = _noise(len(options), vocab, spread=4)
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
    **{name: partial(_matmuls, name) for name in ("matmul", "fp8 matmul", "int4 matmul")},
    "norm": _norm,
    "q/k norm": _head_norm,
    "rope": _rope,
    "attention": _attention,
    "gate": _gate,
    "recurrence": _recurrence,
    "experts": _experts,
    "sampling": _sampling,
}
