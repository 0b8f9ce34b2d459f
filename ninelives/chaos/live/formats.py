"""The structured outputs that a run asks for, each with a test of an answer that owes nothing to llguidance.

Every format has a bounded length, so even a model with random weights comes to its end.
"""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, NamedTuple

import msgspec


class Format(NamedTuple):
    name: str
    fields: dict[str, Any]  # of a call that asks for it
    accepts: Callable[[str], bool]


class _Cat(msgspec.Struct, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(min_length=1, max_length=12)]
    lives: Annotated[int, msgspec.Meta(ge=1, le=9)]
    moods: Annotated[list[Literal["calm", "cross", "asleep"]], msgspec.Meta(max_length=3)]
    indoors: bool


def _is_cat(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=_Cat)
    except msgspec.DecodeError:
        return False
    return True


def _matches(pattern: str) -> Callable[[str], bool]:
    return lambda text: re.fullmatch(pattern, text) is not None


_CAT = msgspec.json.schema(_Cat)["$defs"]["_Cat"]
_TOOL = {"type": "function", "function": {"name": "adopt", "parameters": _CAT, "strict": True}}
_PROSE = r"[ -~]{40,90}\.[0-9]{2}"  # wide, so that drafts are accepted under a grammar too
_SUM = 'start: TERM (" + " TERM){2,6} " = ?"\nTERM: /[1-9][0-9]?/ | "π" | "猫"'
_CHOICES = ["the tide is in", "the tide is out", "café fermé ☕"]

TOOL_CALL = Format(
    "tool call",
    {
        "tools": [_TOOL],
        "tool_choice": {"type": "function", "function": {"name": "adopt"}},
        "truncate_prompt_tokens": 160,  # under a small vocabulary, the tool's description fills the context
    },
    _is_cat,
)
FORMATS = (
    Format("JSON schema", {"structured_outputs": {"json": _CAT}}, _is_cat),
    Format("regex", {"structured_outputs": {"regex": _PROSE}}, _matches(_PROSE)),
    TOOL_CALL,
    Format(
        "grammar",
        {"structured_outputs": {"grammar": _SUM}},
        _matches(r"([1-9][0-9]?|π|猫)( \+ ([1-9][0-9]?|π|猫)){2,6} = \?"),
    ),
    Format("choice", {"structured_outputs": {"choice": _CHOICES}}, _CHOICES.__contains__),
)
