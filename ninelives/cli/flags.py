"""Makes the flags from the settings, and says which kind of value each one reads."""

import argparse
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import inspect

from ninelives.cli.foreign import FOREIGN, Takes
from ninelives.cli.parser import RecordFlag
from ninelives.cli.values import integer, json_object
from ninelives.config.declarations import Declared, declared, flag
from ninelives.config.server_settings import ServerSettings
from ninelives.config.settings import EngineSettings

SETTINGS = declared(EngineSettings) | declared(ServerSettings)

_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_NARGS: dict[Takes, Any] = {"switch": 0, "value": None, "json": None, "values": "+"}
_SECRETS = frozenset(name for name, setting in SETTINGS.items() if setting.secret)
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


def add_flags(parser: argparse.ArgumentParser, shown: Collection[str] = SETTINGS) -> None:
    """The settings that are not `shown` are taken too, and left out of `--help`."""
    parser.usage, parser.epilog = "%(prog)s MODEL [flags]", _FOREIGN_FLAGS
    parser.add_argument("positional_model", nargs="?", metavar="MODEL", help="A hub id or a folder.")
    parser.add_argument("--model", action=RecordFlag, help=argparse.SUPPRESS)
    parser.add_argument(
        "--config", action=RecordFlag, metavar="FILE", help="A YAML file of flags. The command line beats it."
    )
    add_setting_flags(parser, shown)
    for name in SETTINGS.keys() - shown:
        _add(parser, name, SETTINGS[name].short, help=argparse.SUPPRESS)
    for name, row in FOREIGN.items():
        _add(parser, name, row.short, help=argparse.SUPPRESS)


def add_setting_flags(parser: argparse.ArgumentParser, names: Iterable[str]) -> None:
    parser.set_defaults(given=[], problems=[])
    settings = {name: SETTINGS[name] for name in names}
    titles = dict.fromkeys(setting.title for setting in settings.values())
    groups = {title: parser.add_argument_group(title) for title in titles}
    for name, setting in settings.items():
        shown = "" if setting.default in (None, ()) else f" Default: {str(setting.default).lower()}."
        text = (setting.description + shown).replace("`", "").replace("%", "%%")
        _add(groups[setting.title], name, setting.short, help=text, metavar=_metavar(setting))


def _add(group: argparse._ActionsContainer, name: str, short: str, **shown: Any) -> None:
    spellings = [flag(name), *([flag(f"no_{name}")] if TAKES[name] == "switch" else [])]
    group.add_argument(
        *spellings, *filter(None, [short]), action=RecordFlag, nargs=_NARGS[TAKES[name]], **shown
    )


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
        if not texts and name in _SECRETS:  # or a template that lost its secret would open the server
            raise ValueError("one key at least")
        return texts
    if len(texts) != 1:
        raise ValueError("one value")
    text, setting = texts[0], SETTINGS.get(name)
    if TAKES[name] == "switch":
        if (word := text.strip().lower()) not in _TRUE + _FALSE:
            raise ValueError("true or false")
        return word in _TRUE
    if TAKES[name] == "json":
        return json_object(text)
    if setting is None or text in setting.unset:
        return text
    if isinstance(setting.type, inspect.IntType):
        return integer(text.strip())
    if isinstance(setting.type, inspect.FloatType):
        with suppress(ValueError):
            return float(text)
        raise ValueError("a number such as 0.5")
    return text
