"""Reads numbers, sizes and JSON as they are typed on a command line."""

import argparse
import math
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)([kmgtKMGT])")
_MEMORY = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(iB|B)?|B?)")


def at_least(kind: Callable[[str], float], least: float, most: float = math.inf) -> Callable[[str], float]:
    """A `type` for argparse."""

    def number(text: str) -> float:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a finite number of at least {least:g}")
        if value > most:
            raise argparse.ArgumentTypeError(f"{text} is over the limit of {most}")
        return value

    return number


def memory_size(text: str) -> int:
    """A `type` for argparse."""
    size = _MEMORY.fullmatch(text)
    if size is None or not Decimal(size[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GiB, 80GB or 512MiB")
    base: int = 1000 if size[3] == "B" else 1024
    return int(Decimal(size[1]) * base ** " KMGT".index(size[2] or " "))


def integer(text: str) -> int:
    """As in vLLM, `1k` is 1000 and `1K` is 1024. Raises ValueError."""
    if size := _SIZE.fullmatch(text):
        base: int = 1024 if size[2].isupper() else 1000
        return int(Decimal(size[1]) * base ** (1 + "kmgt".index(size[2].lower())))
    with suppress(ValueError):
        return int(text)
    raise ValueError("a whole number such as 4096, 4k or 4K")


def json_object(text: str) -> dict[str, Any]:
    """Raises ValueError, also for what could not be sent on: NaN, or half a surrogate pair."""
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"a JSON object ({error})") from None


def counts(text: str) -> dict[str, int]:
    """Read `image=4,video=0`. Raises ValueError."""
    with suppress(ValueError):
        return {name.strip(): int(count) for name, count in (pair.split("=") for pair in text.split(","))}
    raise ValueError("a JSON object, or counts such as image=4,video=0")


def set_key(values: dict[str, Any], key: str, texts: list[str]) -> None:
    """`a.b` sets one value inside a JSON flag, and `a.b+` appends to a list. Raises ValueError."""
    *parents, last = key.replace("-", "_").removesuffix("+").split(".")
    for parent in parents:
        values = values.setdefault(parent, {})
        if not isinstance(values, dict):
            raise ValueError(f"no key inside {parent}, which is not an object")
    if len(texts) != 1 or not texts[0] or texts[0].startswith("--"):
        raise ValueError("one value")
    value = _json_or_text(texts[0])
    if not key.endswith("+"):
        values[last] = value
    elif not isinstance(items := values.setdefault(last, []), list):
        raise ValueError(f"no more items, as {last} is not a list")
    elif isinstance(value, str):
        items += map(_json_or_text, value.split(","))
    else:
        items += value if isinstance(value, list) else [value]


def _json_or_text(text: str) -> object:
    if text in ("True", "False"):
        return text == "True"
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        if text.startswith(("{", "[")):
            raise ValueError(f"JSON ({error})") from None
        return text
