"""The resolver's notices and problems. They are gathered, so that one error names every bad setting."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from ninelives.errors import StartupError

Keys = TypeVar("Keys", bound=msgspec.Struct)


@dataclass
class Findings:
    notices: list[str] = field(default_factory=list)  # each default that had to move, and why
    problems: list[str] = field(default_factory=list)  # each setting that cannot work, and what would

    def read_keys(self, flag: str, values: Mapping[str, Any], kind: type[Keys]) -> Keys | None:
        """A JSON flag's value as `kind`, or None and a problem."""
        try:
            return msgspec.convert(values, kind)
        except msgspec.ValidationError as error:
            self.problems.append(f"{flag} cannot be used: {str(error).replace('$.', '')}.")
            return None

    def note_idle_keys(self, flag: str, keys: Iterable[str]) -> None:
        if idle := sorted(keys):
            self.notices.append(f"These keys of {flag} have no effect: {', '.join(idle)}.")

    def refusal(self) -> StartupError:
        return StartupError(" ".join(self.problems))
