"""A backend with some operations served by others. Their rows cross through the host, which is slow."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ninelives.kernels.draw import Ids, SamplingRow
from ninelives.kernels.interface import CacheShape, DeltaWeights, Floats, Kernels, Later, Span
from ninelives.messages.steps import Score
from ninelives.weights.quantised import Fp8, Int4, Weight
from ninelives.weights.stored import Stored


class Wrapper:
    """Stands in for another object, and passes on whatever it does not define."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


def _matmul_operation(weights: Sequence[Weight]) -> str:
    """A stack of several formats goes by its rarest."""
    if any(isinstance(weight, Int4) for weight in weights):
        return "int4 matmul"
    return "fp8 matmul" if any(isinstance(weight, Fp8) for weight in weights) else "matmul"


class _Bridge:
    """Carries rows `over` from the worker's own backend to another, and `back`."""

    def __init__(self, home: Kernels[Any], away: Kernels[Any]) -> None:
        self.home, self.away = home, away

    def over(self, x: Any) -> Any:
        return None if x is None else self.away.upload(self.home.download(x))

    def back(self, y: Any) -> Any:
        return self.home.upload(self.away.download(y))

    def ids_over(self, tokens: Any) -> Any:
        return self.away.ids(np.array(self.home.read(tokens)(), np.int64))

    def function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *rows: self.back(function(*map(self.over, rows)))


class _Far(Wrapper):
    """An object of the other backend."""

    def __init__(self, inner: Any, bridge: _Bridge) -> None:
        super().__init__(inner)
        self._bridge = bridge


class _Linear(_Far):
    def __call__(self, x: Any, add: Any = None) -> Any:
        return self._bridge.function(self._inner)(x, add)

    def lookup(self, tokens: Any) -> Any:
        return self._bridge.back(self._inner.lookup(self._bridge.ids_over(tokens)))


class _KvCache(_Far):
    def attention(self, spans: Sequence[Span], *, skip_first: bool = False) -> Callable[[int, Any], Any]:
        attend, bridge = self._inner.attention(spans, skip_first=skip_first), self._bridge
        return lambda layer, qkv: bridge.back(attend(layer, bridge.over(qkv)))

    def writer(self, spans: Sequence[Span]) -> Callable[[int, Any], None]:
        write = self._inner.writer(spans)
        return lambda layer, qkv: write(layer, self._bridge.over(qkv))


class _StatePool(_Far):
    def recurrence(self, spans: Sequence[Span]) -> Callable[[int, DeltaWeights[Any], Any], Any]:
        recur, over = self._inner.recurrence(spans), self._bridge.over

        def bridged(layer: int, weights: DeltaWeights[Any], x: Any) -> Any:
            far = replace(
                weights, taps=over(weights.taps), decay=over(weights.decay), gain=over(weights.gain)
            )
            return self._bridge.back(recur(layer, far, over(x)))

        return bridged


class Mixed(Wrapper):
    def __init__(self, kernels: Kernels[Any], others: Mapping[str, Kernels[Any]]) -> None:
        super().__init__(kernels)
        self._bridges = {operation: _Bridge(kernels, other) for operation, other in others.items()}

    def linear(self, weights: Sequence[Weight], biases: Sequence[Stored]) -> Any:
        return self._object(_matmul_operation(weights), _Linear, "linear", weights, biases)

    def swiglu(self, weights: Sequence[Weight], biases: Sequence[Stored]) -> Any:
        return self._function(_matmul_operation(weights), "swiglu", weights, biases)

    def experts(self, *arguments: Any, **options: Any) -> Any:
        return self._function("experts", "experts", *arguments, **options)

    def rms_norm(self, weight: Floats, eps: float) -> Any:
        return self._function("norm", "rms_norm", weight, eps)

    def head_norm(self, weights: Floats, eps: float) -> Any:
        return self._function("q/k norm", "head_norm", weights, eps)

    def rope(self, cos: Floats, sin: Floats, heads: int, head_dim: int) -> Any:
        return self._function("rope", "rope", cos, sin, heads, head_dim)

    def sigmoid_gate(self, x: Any, gates: Any) -> Any:
        bridge = self._bridges.get("gate")
        return (bridge.function(bridge.away.sigmoid_gate) if bridge else self._inner.sigmoid_gate)(x, gates)

    def kv_cache(self, shape: CacheShape) -> Any:
        return self._object("attention", _KvCache, "kv_cache", shape)

    def state_pool(self, *arguments: Any) -> Any:
        return self._object("recurrence", _StatePool, "state_pool", *arguments)

    def sample(self, logits: Any, draws: Sequence[SamplingRow]) -> Any:
        if bridge := self._bridges.get("sampling"):
            tokens = bridge.away.read(bridge.away.sample(bridge.over(logits), draws))()
            return bridge.home.ids(np.array(tokens, np.int64))
        return self._inner.sample(logits, draws)

    def score(self, logits: Any, tokens: Any, counts: Ids) -> Later[list[Score | None]]:
        kernels: Kernels[Any] = self._inner
        if bridge := self._bridges.get("sampling"):
            kernels, logits, tokens = bridge.away, bridge.over(logits), bridge.ids_over(tokens)
        return kernels.score(logits, tokens, counts)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        with contextlib.ExitStack() as guards:
            for kernels in (self._inner, *{bridge.away for bridge in self._bridges.values()}):
                guards.enter_context(kernels.guard())
            yield

    def _function(self, operation: str, name: str, *arguments: Any, **options: Any) -> Any:
        if bridge := self._bridges.get(operation):
            return bridge.function(getattr(bridge.away, name)(*arguments, **options))
        return getattr(self._inner, name)(*arguments, **options)

    def _object(self, operation: str, far: type[_Far], name: str, *arguments: Any) -> Any:
        if bridge := self._bridges.get(operation):
            return far(getattr(bridge.away, name)(*arguments), bridge)
        return getattr(self._inner, name)(*arguments)
