"""Makes command-line flags from a settings struct."""

import argparse
import json
import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect

from ninelives.config.settings import Settings, flag, read_settings

_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgtKMGT])")


class Flag(NamedTuple):
    name: str
    type: inspect.Type
    default: object
    help: str


def describe_flags(kind: type[msgspec.Struct]) -> Iterator[Flag]:
    for field in msgspec.structs.fields(kind):
        described = inspect.type_info(field.type)
        text = ""
        if isinstance(described, inspect.Metadata):
            text, described = (described.extra_json_schema or {})["description"], described.type
        if isinstance(described, inspect.UnionType):
            described = next(one for one in described.types if not isinstance(one, inspect.NoneType))
        yield Flag(field.name, described, field.default, text)


def add_flags(parser: argparse.ArgumentParser, kind: type[msgspec.Struct]) -> None:
    group = parser.add_argument_group(kind.__doc__)
    for one in describe_flags(kind):
        shown = "" if one.default in (None, ()) else f" Default: {one.default}."
        text = (one.help + shown).replace("`", "").replace("%", "%%")
        group.add_argument(flag(one.name), help=text, **_parsing(one.type))


def read_flags(arguments: argparse.Namespace, kind: type[Settings]) -> Settings:
    return read_settings(kind, {name: getattr(arguments, name) for name in kind.__struct_fields__})


def with_dashes(words: Sequence[str]) -> list[str]:
    """`--a_b=c_d` is `--a-b=c_d`."""
    return [re.sub(r"^--[^=]+", lambda name: name[0].replace("_", "-"), word) for word in words]


def integer(text: str) -> int:
    """As in vLLM, `1k` is 1000 and `1K` is 1024."""
    if size := _SIZE.fullmatch(text):
        base: int = 1024 if size[2].isupper() else 1000
        return int(Decimal(size[1]) * base ** (1 + "kmgt".index(size[2].lower())))
    return int(text)


def _parsing(described: inspect.Type) -> dict[str, Any]:
    match described:
        case inspect.BoolType():
            return {"action": argparse.BooleanOptionalAction}
        case inspect.IntType():
            return {"type": integer, "metavar": "N"}
        case inspect.FloatType():
            return {"type": float, "metavar": "X"}
        case inspect.LiteralType():
            return {"choices": described.values}
        case inspect.DictType():
            return {"type": json.loads, "metavar": "JSON"}
        case inspect.VarTupleType():
            return {"nargs": "+", "metavar": "TEXT"}
    return {"metavar": "TEXT"}
