"""Makes the flags from the settings, and reads a value as it was typed."""

import argparse
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec
from msgspec import inspect

from ninelives.cli.foreign import FOREIGN, Takes
from ninelives.cli.parser import Note
from ninelives.config.settings import Declared, EngineSettings, ServerSettings, declared, flag

SETTINGS = declared(EngineSettings) | declared(ServerSettings)

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)([kmgtKMGT])")
_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_NARGS: dict[Takes, Any] = {"switch": 0, "value": None, "json": None, "values": "+"}
_FOREIGN_FLAGS = (
    "vLLM's other common flags are known too. One that cannot change an answer gets a notice, and the rest "
    "are refused by name."
)


def _takes(setting: Declared) -> Takes:
    kinds: dict[type, Takes] = {
        inspect.BoolType: "switch",
        inspect.DictType: "json",
        inspect.VarTupleType: "values",
    }
    return kinds.get(type(setting.type), "value")


TAKES: dict[str, Takes] = {
    "model": "value",
    **{name: _takes(setting) for name, setting in SETTINGS.items()},
    **{name: row.takes for name, row in FOREIGN.items()},
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.epilog = "%(prog)s MODEL [flags]", _FOREIGN_FLAGS
    parser.set_defaults(given=[], problems=[])
    parser.add_argument("model_word", nargs="?", metavar="MODEL", help="A hub id or a folder.")
    parser.add_argument("--model", action=Note, help=argparse.SUPPRESS)
    parser.add_argument(
        "--config", action=Note, metavar="FILE", help="A YAML file of flags. The command line beats it."
    )
    titles = dict.fromkeys(setting.title for setting in SETTINGS.values())
    groups = {title: parser.add_argument_group(title) for title in titles}
    for name, setting in SETTINGS.items():
        shown = "" if setting.default in (None, ()) else f" Default: {str(setting.default).lower()}."
        text = (setting.description + shown).replace("`", "").replace("%", "%%")
        _add(groups[setting.title], name, setting.short, help=text, metavar=_metavar(setting))
    for name, row in FOREIGN.items():
        _add(parser, name, row.short, help=argparse.SUPPRESS)


def _add(group: argparse._ActionsContainer, name: str, short: str, **shown: Any) -> None:
    spellings = [flag(name), *([flag(f"no_{name}")] if TAKES[name] == "switch" else [])]
    group.add_argument(*spellings, *filter(None, [short]), action=Note, nargs=_NARGS[TAKES[name]], **shown)


def _metavar(setting: Declared) -> str:
    if isinstance(setting.type, inspect.LiteralType):
        return "{" + ",".join(map(str, setting.type.values)) + "}"
    names: dict[type, str] = {inspect.IntType: "N", inspect.FloatType: "X", inspect.DictType: "JSON"}
    return names.get(type(setting.type), "TEXT")


def read_value(name: str, texts: list[str]) -> Any:
    """Raises ValueError with what the flag takes."""
    if TAKES[name] == "values":
        with suppress(msgspec.DecodeError, UnicodeError):  # vLLM's CORS flags take a JSON list
            texts = texts if len(texts) != 1 else msgspec.json.decode(texts[0], type=list[str])
        if not texts and name == "api_key":  # or a template that lost its secret would open the server
            raise ValueError("one key at least")
        return texts
    if len(texts) != 1:
        raise ValueError("one value")
    text, setting = texts[0], SETTINGS.get(name)
    if TAKES[name] == "switch":
        if text.strip().lower() not in _TRUTHS:
            raise ValueError("true or false")
        return _TRUTHS[text.strip().lower()]
    if TAKES[name] == "json":
        return _json_object(text)
    if setting is None or text in setting.unset:
        return text
    if isinstance(setting.type, inspect.IntType):
        return _integer(text.strip())
    if isinstance(setting.type, inspect.FloatType):
        with suppress(ValueError):
            return float(text)
        raise ValueError("a number such as 0.5")
    return text


def _integer(text: str) -> int:
    """As in vLLM, `1k` is 1000 and `1K` is 1024."""
    if size := _SIZE.fullmatch(text):
        base: int = 1024 if size[2].isupper() else 1000
        return int(Decimal(size[1]) * base ** (1 + "kmgt".index(size[2].lower())))
    with suppress(ValueError):
        return int(text)
    raise ValueError("a whole number such as 4096, 4k or 4K")


def _json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"a JSON object ({error})") from None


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
