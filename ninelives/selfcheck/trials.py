"""Checks one candidate against the reference at a model's own shape, and times it."""

import time
from collections.abc import Callable
from dataclasses import replace as changed
from functools import cached_property
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from ninelives.kernels import cuda
from ninelives.kernels.buffers import BatchLimits
from ninelives.kernels.compare import Disagreement, require_close
from ninelives.kernels.interface import Floats, Kernels
from ninelives.kernels.triton.backend import TritonKernels
from ninelives.kernels.triton.experts import Experts
from ninelives.kernels.triton.projections import Linear
from ninelives.selfcheck.attention import cache_shape, options_for
from ninelives.selfcheck.batches import Batches, Span, graph_shape
from ninelives.selfcheck.checks import check, precision_of
from ninelives.selfcheck.fusions import check_fusions
from ninelives.selfcheck.noise import noise
from ninelives.selfcheck.projections import expert_inputs
from ninelives.selfcheck.shapes import Call, distinct_calls
from ninelives.specs.device import is_on_cuda
from ninelives.specs.model import AttentionSpec
from ninelives.specs.rounding import cdiv
from ninelives.specs.tuning import PREFILL_ATTENTION, TUNED_ROWS, Candidate, fewest_rows, tuned_rows
from ninelives.specs.worker import WorkerSpec

_DISTINCT_ROWS = 37  # that the reference computes; a larger step repeats them
_COMPARED_ROWS = 48
_CONTEXT, _CACHED_TOKENS = 2048, 1 << 17  # of a decoding row, and at most of all of them

_Work = Callable[[], Tensor]


class Trials:
    def __init__(self, spec: WorkerSpec, kernels: TritonKernels, reference: Kernels[Any]) -> None:
        self._kernels = kernels
        self._most_rows = tuned_rows(spec.max_step_tokens)
        self._time_ns = cuda.time_replays if is_on_cuda(spec.kernels) else _time_once
        self._subjects: dict[Candidate, _Projection | _Attention] = {}
        kernels.choose(())
        with kernels.guard():
            for rank in spec.distinct_ranks():
                calls = distinct_calls(rank, cuts_vocabulary=False)
                subjects: list[_Projection | _Attention] = [
                    *(_Projection(rank, kernels, reference, call) for call in calls),
                    *(_Attention(rank, kernels, reference, group) for group in rank.local.attention_groups),
                ]
                for subject in subjects:
                    self._subjects |= dict.fromkeys(subject.candidates(), subject)

    def candidates(self) -> list[Candidate]:
        """The first of each case is its default."""
        return [
            one for one in self._subjects if one.rows <= self._most_rows or one.operation == PREFILL_ATTENTION
        ]

    def run(self, candidate: Candidate) -> int:
        """Return its nanoseconds. Raises Disagreement, or whatever the kernel raises."""
        subject = self._subjects[candidate]
        with self._kernels.guard():
            subject.check(candidate)
            self._kernels.choose([candidate])
            return self._time_ns(subject.work(candidate, min(candidate.rows, self._most_rows)))


def _time_once(work: _Work) -> int:
    """Triton's interpreter has no graphs to replay."""
    began = time.perf_counter_ns()
    work()
    return time.perf_counter_ns() - began


class _Projection:
    """A dense projection, or a layer's experts."""

    def __init__(self, spec: WorkerSpec, kernels: TritonKernels, reference: Kernels[Any], call: Call) -> None:
        self._spec, self._kernels, self._reference, self._call = spec, kernels, reference, call
        self._by_layout = {"": self._load(kernels)}

    def candidates(self) -> list[Candidate]:
        loaded = self._by_layout[""]
        return loaded.candidates() if isinstance(loaded, Linear | Experts) else []

    def check(self, candidate: Candidate) -> None:
        """Check the fewest and the most rows. Under --deterministic it must give the default's bits."""
        expected, bits = self._expected, self._bits if self._spec.device.is_deterministic else None
        self._kernels.choose([candidate])
        if candidate.layout not in self._by_layout:
            self._by_layout[candidate.layout] = self._load(self._kernels)
        for count in {fewest_rows(candidate.rows), candidate.rows}:
            rng = np.random.default_rng(count)
            sources = rng.integers(_DISTINCT_ROWS, size=count).astype(np.int32)
            compared = np.unique([0, count - 1, *rng.integers(count, size=_COMPARED_ROWS)]).astype(np.int32)
            ours = self._run(candidate.layout, sources, compared)
            require_close(ours, expected[sources[compared]], precision_of(candidate.operation, self._spec))
            if bits is not None and not np.array_equal(ours, bits[sources[compared]]):
                raise Disagreement("its bits are not those of the default kernel")

    def work(self, candidate: Candidate, rows: int) -> _Work:
        """A residual is left out where it may be, since the next norm adds it if the product does not."""
        kernels, loaded = self._kernels, self._by_layout[candidate.layout]
        widths = [one.shape[1] for one in self._inputs[: 3 if self._call.method == "experts" else 1]]
        inputs = [torch.randn(rows, width, dtype=kernels.dtype, device=kernels.device) for width in widths]
        return lambda: kernels.as_tensor(loaded(*inputs))

    def _load(self, kernels: Any) -> Any:
        return getattr(kernels, self._call.method)(self._call.weights, *self._call.others)

    def _run(self, layout: str, sources: Any, compared: Any) -> Floats:
        kernels = self._kernels
        inputs = [kernels.take(kernels.upload(one), kernels.send(sources)) for one in self._inputs]
        return kernels.download(kernels.take(self._by_layout[layout](*inputs), kernels.send(compared)))

    @cached_property
    def _inputs(self) -> list[Floats]:
        method, weights, _ = self._call
        if method == "experts":
            return expert_inputs(self._call, _DISTINCT_ROWS, self._spec.model.experts.count)
        x = noise(_DISTINCT_ROWS, weights[0].shape[1])
        out_features = sum(one.shape[0] for one in weights)
        has_residual = method == "linear" and out_features == self._spec.model.hidden_size
        return [x, noise(_DISTINCT_ROWS, out_features, seed=1, spread=0.5)] if has_residual else [x]

    @cached_property
    def _expected(self) -> Floats:
        reference = self._reference
        return reference.download(self._load(reference)(*map(reference.upload, self._inputs)))

    @cached_property
    def _bits(self) -> Floats:
        self._kernels.choose(())
        each = np.arange(_DISTINCT_ROWS, dtype=np.int32)
        return self._run("", each, each)


class _Attention:
    def __init__(
        self, spec: WorkerSpec, kernels: TritonKernels, reference: Kernels[Any], group: AttentionSpec
    ) -> None:
        self._spec, self._kernels, self._reference = spec, kernels, reference
        self._context, tokens = (
            (_CONTEXT, _CACHED_TOKENS) if is_on_cuda(spec.kernels) else (8, TUNED_ROWS[-1])
        )
        self._shape = cache_shape(spec, group, num_layers=1, num_pages=cdiv(tokens, spec.page_size))
        self._options = options_for(kernels, spec, group)
        self._passed: set[tuple[str, str]] = set()

    def candidates(self) -> list[Candidate]:
        cache = self._kernels.kv_cache(changed(self._shape, num_pages=1))
        return list(cache.candidates(self._options, has_drafts=bool(self._spec.speculation)))

    def check(self, candidate: Candidate) -> None:
        """The usual checks, with this kernel for any number of rows."""
        if (candidate.operation, candidate.kernel) not in self._passed:
            self._kernels.choose(replace(candidate, rows=rows) for rows in TUNED_ROWS)
            check("attention", self._spec, self._kernels, self._reference)
            check_fusions(self._spec, self._kernels, self._reference)
            self._passed.add((candidate.operation, candidate.kernel))

    def work(self, candidate: Candidate, rows: int) -> _Work:
        kernels, shape = self._kernels, self._shape
        is_prefill = candidate.operation == PREFILL_ATTENTION
        count, length = (1, rows) if is_prefill else (rows, min(self._context, _CACHED_TOKENS // rows))
        pages = np.resize(
            np.random.default_rng(0).permutation(shape.num_pages), (count, cdiv(length, shape.page_size))
        )
        spans = [Span(0 if is_prefill else length - 1, length, own) for own in pages.tolist()]
        limits = BatchLimits(seats=count, tokens=rows, length=length, page_size=shape.page_size, vocab_size=2)
        batch = Batches(kernels, limits).make(spans, None if is_prefill else graph_shape(rows, 0))
        cache = kernels.kv_cache(shape)
        cache.pool.copy_(torch.randn_like(cache.pool, dtype=kernels.dtype))  # torch draws no FP8
        cache.plan(batch)
        width = (shape.num_heads + 2 * shape.num_kv_heads) * shape.head_dim
        qkv = torch.randn(rows, width, dtype=kernels.dtype, device=kernels.device)
        return lambda: kernels.as_tensor(cache.attend(batch, 0, qkv, self._options))
