"""How a setting is declared, and how given values are checked against the declarations."""

import difflib
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, inspect

from ninelives.errors import StartupError

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
SecondsOrZero = Annotated[float, Meta(ge=0, le=1e9)]
Words = tuple[Annotated[str, Meta(min_length=1)], ...]
Json = dict[str, Any] | None

Settings = TypeVar("Settings", bound=msgspec.Struct)


class Declared(msgspec.Struct, frozen=True, kw_only=True):
    """One setting's declaration, taken apart."""

    name: str
    annotation: Any
    type: inspect.Type  # without the `| None`
    default: object
    title: str
    description: str
    short: str = ""  # a short flag, such as -tp
    unset: list[object] = []  # values that ask for the default
    secret: bool = False  # no message may show its value


def option(group: str, text: str, **extra: object) -> Meta:
    """Annotate a setting with its group and its help. `extra` sets the optional fields of `Declared`."""
    return Meta(title=group, description=text, extra=extra)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def declared(kind: type[msgspec.Struct]) -> dict[str, Declared]:
    found = {}
    for field in msgspec.structs.fields(kind):
        meta, bare = field.type.__metadata__[-1], inspect.type_info(field.type)
        while isinstance(bare, inspect.Metadata | inspect.UnionType):
            bare = bare.type if isinstance(bare, inspect.Metadata) else bare.types[0]
        found[field.name] = Declared(
            name=field.name,
            annotation=field.type,
            type=bare,
            default=field.default,
            title=meta.title,
            description=meta.description,
            **meta.extra,
        )
    return found


def read_settings(kind: type[Settings], values: Mapping[str, Any]) -> Settings:
    """Check settings given by name. None asks for the default. One StartupError names every bad one."""
    known = declared(kind)
    checked = {}
    problems = []
    for name, value in values.items():
        if name not in known:
            hint = "".join(f"; did you mean {near}?" for near in difflib.get_close_matches(name, known, 1))
            problems.append(f"There is no setting {name}{hint or '.'}")
        elif value is not None and value not in known[name].unset:
            try:
                checked[name] = _check(known[name], value)
            except StartupError as error:
                problems.append(str(error))
    if problems:
        raise StartupError(" ".join(problems))
    return kind(**checked)


def _check(setting: Declared, value: object) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and setting.default == ():
        value = (value,)
    try:
        return msgspec.convert(value, setting.annotation)
    except (msgspec.ValidationError, UnicodeError) as error:
        reason = ": " + re.sub(r" - at .*", "", str(error))
        if isinstance(setting.type, inspect.LiteralType):
            reason = f"; use one of {', '.join(map(str, setting.type.values))}"
        shown = "its value" if setting.secret else f"{value!r:.200}"
        raise StartupError(f"{flag(setting.name)} cannot be {shown}{reason}.") from None
