"""The part of the kernel interface that multiplies by weights: projections, gated MLPs and experts."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from ninelives.weights.quantised import Weight
from ninelives.weights.stored import Stored

T = TypeVar("T")


class Expert(NamedTuple):
    gate: Weight
    up: Weight
    down: Weight


class Linear(Protocol[T]):
    def __call__(self, x: T, add: T | None = None) -> T:
        """Return x Wᵀ + b, plus `add`."""

    def lookup(self, tokens: T) -> T:
        """Return rows of a W of one plain weight, so that a tied embedding is held once.

        A negative id, which is a sampler's fault, reads row 0.
        """


class Experts(Protocol[T]):
    def __call__(self, x: T, logits: T, add: T) -> T:
        """Return `add` plus the outputs of each row's likeliest experts, weighted by softmax(logits)."""


class Projections(Protocol[T]):
    def linear(self, weights: Sequence[Weight], biases: Sequence[Stored]) -> Linear[T]:
        """Load the weights, each [out_features, in_features], stacked into one W.

        There is a bias for each, or none. Each stays in its own type, and is widened only while it is used.
        """

    def swiglu(self, weights: Sequence[Weight], biases: Sequence[Stored]) -> Callable[[T], T]:
        """Load a gate and an up projection, and return x ↦ silu(gate(x)) · up(x)."""

    def experts(self, experts: Sequence[Expert], top_k: int, renormalise: bool, first: int = 0) -> Experts[T]:
        """Load the experts, each x ↦ down(silu(gate(x)) · up(x)). Renormalised weights sum to 1.

        They answer to the logits from `first` on. Any other expert is another rank's: it is chosen and
        weighted as usual, and adds nothing here.
        """
