"""The part of the kernel interface that multiplies by weights: projections, gated MLPs and experts."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from ninelives.specs.model import Activation, ExpertsSpec, Scoring
from ninelives.weights.quantised import Weight
from ninelives.weights.stored import Stored

T = TypeVar("T")

# gelu_tanh(x) is x · sigmoid(x · (GELU_LINEAR + GELU_CUBIC · x²)), as 1 + tanh(y) is 2 sigmoid(2y).
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
# swiglu_oai is (u + 1) · g · sigmoid(ALPHA · g), where g = min(gate, LIMIT) and u is up held to ±LIMIT.
OAI_ALPHA, OAI_LIMIT = 1.702, 7.0
RENORMALISE_EPS = 1e-20  # added to the sum, since sigmoids may all be 0


class Expert(NamedTuple):
    gate: Weight
    up: Weight
    down: Weight


class ExpertBiases(NamedTuple):
    """Each is [experts, out_features]."""

    gate: NDArray[np.float32]
    up: NDArray[np.float32]
    down: NDArray[np.float32]


class Routing(NamedTuple):
    """A token goes to the experts with its `top_k` largest logits, and their scores weight their outputs.

    With a `bias` it chooses by score + bias. With `groups` it then chooses only within the `top_groups` runs
    of neighbouring experts whose best two add up to most. The lower number wins a tie.
    """

    top_k: int
    scoring: Scoring
    renormalise: bool  # the chosen scores are scaled to sum to 1
    num_experts: int = 0  # on all ranks together, as a hint of how many tokens each will get
    bias: NDArray[np.float32] | None = None  # by expert, as is the next
    gains: NDArray[np.float32] | None = None  # multiply the weights, last
    groups: int = 1  # above 1 only with a bias
    top_groups: int = 1

    @classmethod
    def of(
        cls,
        spec: ExpertsSpec,
        bias: NDArray[np.float32] | None = None,
        gains: NDArray[np.float32] | None = None,
    ) -> "Routing":
        return cls(
            top_k=spec.per_token,
            scoring=spec.scoring,
            renormalise=spec.renormalise,
            num_experts=spec.count,
            bias=bias,
            gains=gains,
            groups=spec.groups,
            top_groups=spec.top_groups,
        )


class Linear(Protocol[T]):
    def __call__(self, x: T, add: T | None = None) -> T:
        """Return x Wᵀ + b, plus `add`."""

    def lookup(self, tokens: T) -> T:
        """Return rows of a W of one plain weight, so that a tied embedding is held once.

        A negative id, which is a sampler's fault, reads row 0.
        """


class Glu(Protocol[T]):
    def __call__(self, x: T, add: T | None = None) -> T:
        """Return activation(gate(x)) · up(x). `add` is [gate | up], and is added before the activation."""


class Experts(Protocol[T]):
    def __call__(self, x: T, logits: T, add: T | None) -> T:
        """Return `add` plus the weighted outputs of each row's chosen experts."""


class Projections(Protocol[T]):
    def linear(self, weights: Sequence[Weight], biases: Sequence[Stored]) -> Linear[T]:
        """Load the weights, each [out_features, in_features], stacked into one W.

        There is a bias for each, or none. Each stays in its own type, and is widened only while it is used.
        """

    def glu(self, weights: Sequence[Weight], biases: Sequence[Stored], activation: Activation) -> Glu[T]:
        """Load a gate and an up projection."""

    def experts(
        self,
        experts: Sequence[Expert],
        routing: Routing,
        activation: Activation,
        first: int = 0,
        biases: ExpertBiases | None = None,
    ) -> Experts[T]:
        """Load the experts, each x ↦ down(activation(gate(x)) · up(x)).

        They answer to the logits from `first` on. Any other expert is another rank's: it is chosen and
        weighted as usual, and adds nothing here.
        """
