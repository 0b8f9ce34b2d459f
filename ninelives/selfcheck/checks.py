"""Runs each operation on a backend and on the reference, with one rank's shapes and a few ragged rows."""

from dataclasses import replace as changed
from typing import Any

import numpy as np
from msgspec.structs import replace

from ninelives.errors import InvariantError
from ninelives.kernels.buffers import BatchLimits
from ninelives.kernels.compare import require_close
from ninelives.kernels.draw import LEAST_KEPT_SCORE, SamplingRow
from ninelives.kernels.interface import Floats, Kernels
from ninelives.kernels.scoring import sample_and_score
from ninelives.selfcheck import projections, tasks
from ninelives.selfcheck.attention import (
    attention,
    make_batch,
    model_axes,
    padded_noise,
    qkv_width,
    rope_table,
)
from ninelives.selfcheck.batches import Batches, Span
from ninelives.selfcheck.encoders import encoder
from ninelives.selfcheck.lora import lora
from ninelives.selfcheck.noise import ROWS, Case, Results, delta_weights, gains, noise
from ninelives.selfcheck.shapes import input_group
from ninelives.specs.device import has_fp8_arithmetic, is_on_cuda
from ninelives.specs.model import Dtype
from ninelives.specs.rounding import cdiv
from ninelives.specs.worker import WorkerSpec

_SEATS, _DRAFTS, _LOGPROBS = 10, 2, 3


def check(operation: str, spec: WorkerSpec, kernels: Kernels[Any], reference: Kernels[Any]) -> None:
    """Raises Disagreement, or whatever the kernel raises. Ranks of equal shapes are checked once."""
    case = _CASES[operation]
    for rank in spec.distinct_ranks():
        with kernels.guard():
            for ours, expected in zip(case(kernels, rank), case(reference, rank), strict=True):
                if not np.isfinite(expected).all():
                    raise InvariantError("the reference's result is not finite")
                require_close(ours, expected, precision_of(operation, spec))


def precision_of(operation: str, spec: WorkerSpec) -> Dtype:
    """Return the type whose rounding a kernel is allowed.

    The codes of experts' hidden values, which the last bit of a sum may move, cost about as much as bfloat16.
    """
    has_fp8 = has_fp8_arithmetic(spec.device.capability, spec.dtype)
    is_fp8 = has_fp8 and operation == "experts" and input_group(spec, of_experts=True)
    return "bfloat16" if is_fp8 else spec.dtype


def _batches(kernels: Kernels[Any], spec: WorkerSpec, length: int, drafts: int = 0) -> Batches:
    limits = BatchLimits(
        seats=_SEATS,
        tokens=max(length, _SEATS * (1 + drafts)),
        length=length,
        page_size=spec.page_size,
        vocab_size=spec.model.vocab_size,
        drafts=drafts,
        logprobs=_LOGPROBS,
        has_saves=True,
    )
    return Batches(kernels, limits)


def _rows(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    values, places = noise(ROWS, spec.local.hidden_size), np.array([ROWS - 1, -1, 7], np.int32)
    x, target = kernels.upload(values), kernels.upload(-values)
    kernels.put(target, kernels.send(places), kernels.take(x, kernels.send(np.roll(places, 1))))
    yield kernels.download(kernels.join(target, kernels.columns(x, np.arange(values.shape[1])[::-2].copy())))
    log = [token % spec.model.vocab_size for token in (4, 5, 6, 7, 4, 5, 6, 7, 9, 4, 5, 6, 7, 4, 5, 6)]
    spans = [Span(0, ROWS - 6, tokens=log[:13]), Span(13, 16, drafts=2, saves=[(15, 1), (16, 2)], tokens=log)]
    spans.append(Span(2, 5, drafts=2, tokens=log[:5]))
    batch = _batches(kernels, spec, 2 * ROWS, _DRAFTS).make(spans)
    values[3, -1] = np.inf
    kernels.flag_non_finite(kernels.upload(values), batch)
    kernels.write(batch.outputs.sampled, np.array([log[at] for at in (0, 14, 3, 0, 3, 4, 5)], np.int32))
    kernels.accept(batch)
    kernels.match_ngrams(batch, 2, 3)
    derived = (batch.tokens, batch.positions, batch.save_slots, batch.last_tokens, batch.pick_positions)
    yield from kernels.fetch(*derived, *batch.outputs, *batch.leases[:3]).wait()
    if draft := batch.draft:
        kernels.write(batch.inputs.reaches, np.full(len(spans), 2 * ROWS, np.int32))
        kernels.prepare(draft, 1)
        kernels.append_drafts(draft)
        yield from kernels.fetch(draft.tokens, draft.positions, batch.leases.tokens).wait()


def _norm(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    width = spec.local.hidden_size
    norm = kernels.rms_norm(gains(width), spec.local.norm_eps)
    yield kernels.download(norm(kernels.upload(noise(ROWS, width, spread=4))))


def _elementwise(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    """The values reach past every limit of an activation, and past the cap."""
    model = spec.local
    x, other = (noise(ROWS, model.hidden_size, seed=seed, spread=5) for seed in range(2))
    yield kernels.download(kernels.activate(kernels.upload(x), kernels.upload(other), model.activation))
    yield kernels.download(kernels.scale(kernels.upload(x), 0.3))
    yield kernels.download(kernels.scale(kernels.upload(x), -1.7, kernels.upload(other)))
    yield kernels.download(kernels.soft_cap(kernels.upload(x), 3.0))


def _head_norm(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    """Norm the heads of q and k, and then those of v too."""
    for group in spec.local.attention_groups:
        for heads in (group.num_heads + parts * group.num_kv_heads for parts in (1, 2)):
            norm = kernels.head_norm(gains(heads, group.head_dim), spec.local.norm_eps)
            yield kernels.download(norm(kernels.upload(noise(ROWS, qkv_width(group), spread=2))))


def _gate(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    model = spec.local
    width = model.num_heads * model.head_dim
    for own, gates in ((width, width), (model.experts.shared_width or width, 1)):
        inputs = (noise(ROWS, own), noise(ROWS, gates, seed=1, spread=2))
        yield kernels.download(kernels.sigmoid_gate(*map(kernels.upload, inputs)))


def _rope(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    for group in spec.local.attention_groups:
        table, heads = rope_table(kernels, spec, group, 5), group.num_heads + group.num_kv_heads
        x = kernels.upload(noise(3, qkv_width(group)))
        positions = kernels.send(np.array([4, -1, 2], np.int32))
        yield kernels.download(
            kernels.rope(x, positions, table, heads, group.head_dim, model_axes(kernels, spec, 3))
        )


def _recurrence(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    shape = replace(spec.local.recurrent, layers=(0, 1))
    long = 300 if is_on_cuda(spec.kernels) else 40
    pool, saved = kernels.state_pool(shape, 4, spec.dtype), long // 32 * 16
    weights = delta_weights(kernels, shape)
    batches = _batches(kernels, spec, long + 4, _DRAFTS)

    def step(*spans: Span, is_padded: bool = False) -> Floats:
        """The first of a row's drafts is accepted, as every token is 0, and the second is not."""
        pool.plan(batch := make_batch(batches, spec, spans, is_padded))
        count, results = sum(one.end - one.start for one in spans), []
        for layer in (0, 1):
            x = kernels.upload(padded_noise(batch, count, shape.input_width, 2 * spans[0].end + layer))
            results.append(kernels.download(pool.recur(batch, layer, weights, x))[:count])
        if batch.shape.drafts:
            kernels.write(batch.outputs.sampled, np.array([0, 1, 0], np.int32))
            kernels.accept(batch)
            pool.commit(batch)
        return np.vstack(results)

    pool.initialise({0: -1, 1: -1})
    yield step(Span(0, 1, slot=0), Span(0, long, slot=1, saves=[(saved, 2)]))
    pool.initialise({3: 2})
    yield step(Span(1, 2, slot=0), Span(saved, saved + 5, slot=3), Span(long, long + 1, slot=1))
    yield step(Span(2, 5, slot=0, drafts=2))
    yield step(Span(4, 7, slot=0, drafts=2, saves=[(5, 3), (7, 1)]), is_padded=True)
    yield step(Span(6, 7, slot=0), Span(long + 1, long + 2, slot=1), Span(5, 6, slot=3), is_padded=True)


def _sampling(kernels: Kernels[Any], spec: WorkerSpec) -> Results:
    vocab = spec.model.vocab_size
    some = list(range(0, vocab, 3))
    options: list[dict[str, Any]] = [
        {"temperature": 0.0},
        {"temperature": 0.7},
        {"top_k": min(5, vocab - 1), "temperature": 2.0},
        {"top_p": 0.6, "min_p": 0.02},
        {"repetition": 1.5, "presence": 1.0, "frequency": 0.5},
        {"allowed": some, "bias": dict(zip(some, range(4), strict=False))},
        {"stops": some, "min_length": 1000},
        {},
    ]
    values = noise(len(options), vocab, spread=4)
    values[-1, -1] = np.nan
    log = np.tile(values[4].argsort()[-4:], 3)[:10].tolist()  # the likeliest tokens are penalised
    span = Span(9, 10, tokens=log, prompt_length=3, logprobs=min(_LOGPROBS, vocab))
    batches, logits = _batches(kernels, spec, 16), kernels.upload(values)
    batch = batches.make(
        [changed(span, sampling=SamplingRow(seed=row, **own)) for row, own in enumerate(options)]
    )
    mask = np.random.default_rng(0).integers(-(2**31), 2**31, cdiv(vocab, 32)).astype(np.int32)
    batches.buffers.set_masks(batch, {6: mask})
    sample_and_score(kernels, spec.logprobs_mode, logits, batch, slice(0, len(options)))
    yield from kernels.fetch(batch.outputs.sampled, batch.scores.ids).wait()
    scores = kernels.fetch(batch.scores.logprobs).wait()[0][:-1]
    yield np.where(scores < LEAST_KEPT_SCORE, 0, scores)


_CASES: dict[str, Case] = {
    tasks.ROWS: _rows,
    tasks.ELEMENTWISE: _elementwise,
    **projections.CASES,
    "norm": _norm,
    "q/k norm": _head_norm,
    "rope": _rope,
    "attention": attention,
    "encoder": encoder,
    "gate": _gate,
    "recurrence": _recurrence,
    "lora": lora,
    "sampling": _sampling,
}
