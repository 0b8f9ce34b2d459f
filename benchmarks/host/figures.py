"""A measured figure beside its target."""

from typing import NamedTuple


class Figure(NamedTuple):
    name: str
    value: float
    unit: str
    limit: float | None = None  # None for a figure that has no target
    detail: str = ""

    @property
    def is_missed(self) -> bool:
        return self.limit is not None and self.value > self.limit

    def __str__(self) -> str:
        target = "" if self.limit is None else f"<= {self.limit:g} {self.unit}"
        verdict = "" if self.limit is None else "MISSED" if self.is_missed else "ok"
        value = f"{self.value:.2f}" if isinstance(self.value, float) else self.value
        return f"{self.name:<52}{value:>8} {self.unit:<4}{target:<12}{verdict:<8}{self.detail}".rstrip()
