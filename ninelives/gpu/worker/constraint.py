"""Follows a lease's output through its grammar, beside the sampler."""

from collections.abc import Sequence
from typing import Protocol

from ninelives.errors import InvariantError
from ninelives.gpu.kernels.draw import Mask
from ninelives.messages.grammar import Grammar
from ninelives.specs.worker import WorkerSpec


class Constraint(Protocol):
    def masks(self, drafts: Sequence[int]) -> Sequence[Mask | None]:
        """Say what may follow the output, and then each draft for as long as the grammar allows them.

        None allows everything. No masks at all mean that the grammar has failed. Nothing is consumed.
        """

    def advance(self, tokens: Sequence[int]) -> None: ...


class Grammars:
    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = spec

    def open(self, grammar: Grammar, output: Sequence[int]) -> Constraint:
        raise InvariantError("no request can have a grammar")
