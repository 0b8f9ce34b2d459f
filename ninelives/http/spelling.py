"""Tells a typo in a field's name from a field that is meant for another server."""

from collections.abc import Collection, Iterable
from itertools import islice

from ninelives import InvalidRequest

MIN_CHARS = 4  # shorter names are all one edit from one another
MAX_CHECKED = 64  # unknown fields of one body
# Clients send these on purpose, to OpenAI, Anthropic or a gateway.
FOREIGN_FIELDS = frozenset({"speed", "top_a", "top_n", "mode", "models"})


def refuse_typos(names: Iterable[str], own: Collection[str], elsewhere: Collection[str] = ()) -> None:
    """Raise InvalidRequest for a name that is one edit from one of `own`, and is known nowhere."""
    unknown = (name for name in names if name not in own and name not in elsewhere)
    for name in islice(unknown, MAX_CHECKED):
        if len(name) < MIN_CHARS or name in FOREIGN_FIELDS:
            continue
        if meant := sorted(one for one in own if _is_one_edit_apart(name, one)):
            raise InvalidRequest(f"There is no field {name}; did you mean {' or '.join(meant)}?", name)


def _is_one_edit_apart(first: str, second: str) -> bool:
    """Whether they differ by one inserted, deleted or replaced character, or by one swap."""
    if abs(len(first) - len(second)) > 1:
        return False
    same = next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), None)
    if same is None:
        return True
    first, second = first[same:], second[same:]
    is_swap = first[:2] == second[1::-1] and first[2:] == second[2:]
    return is_swap or first[1:] in (second, second[1:]) or first == second[1:]
