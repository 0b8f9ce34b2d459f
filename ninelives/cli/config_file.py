"""Reads `--config`, a YAML file of flags. PyYAML gets the bytes as they are."""

import json
import re
import unicodedata
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import yaml
from yaml.reader import ReaderError

from ninelives.cli.flags import SETTINGS, TAKES
from ninelives.cli.foreign import FOREIGN
from ninelives.cli.parser import FlagUse, unknown_flag
from ninelives.config.declarations import flag

MAX_FILE_BYTES = 1 << 20

_NULL = "tag:yaml.org,2002:null"
_CURLY_QUOTES = tuple("\u2018\u201c\u201e\u00ab")
_SHORTS = {row.short[1:]: name for name, row in (SETTINGS | FOREIGN).items() if row.short}


class _Loader(yaml.SafeLoader):
    """Refuses valid YAML that does not mean what it seems to. 1e6 is a number, and a date is text."""

    def check_printable(self, data: str) -> None:
        """Refuse a control character with its line number, which PyYAML's own error lacks."""
        if found := self.NON_PRINTABLE.search(data):
            line = data.count("\n", 0, found.start()) + 1
            raise ValueError(f"line {line} has {_describe(found[0])}; save the file as plain UTF-8 text")

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        if node.tag.startswith("!"):
            _refuse(node, "has a value that starts with !, which YAML reads as a tag; quote it")
        if node.style is None and node.value.startswith(_CURLY_QUOTES):
            _refuse(node, "has curly quotes, which YAML keeps in the value; use straight ones")
        if node.style is None and (character := _invisible(node.value)):
            _refuse(node, f"has {_describe(character)}, which YAML reads as text; retype it, or quote it")
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        for key, value in node.value:
            if value.tag == _NULL and not value.value and ":" in key.value:
                _refuse(key, "has no space after a colon, so YAML reads the value as part of the key")
        return super().construct_mapping(node, deep)


def _construct_integer(loader: _Loader, node: yaml.ScalarNode) -> int:
    if re.match(r"[-+]?0\d|.*:", node.value):
        _refuse(node, "has a number that YAML reads in base 8 or 60; write it in plain digits, or quote it")
    return loader.construct_yaml_int(node)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", _construct_integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_config(path: str, problems: list[str]) -> list[FlagUse]:
    """A scalar is handed on as it was typed, so that the name `1.10` or the key `0123` is no number."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is over the limit of {MAX_FILE_BYTES} bytes")
        return list(_read(data, path, problems))
    except OSError as error:
        problems.append(f"--config {path} cannot be read: {error.strerror}.")
    except ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        problems.append(
            f"--config {path} is not valid {error.encoding.upper()} at line {line}; save the file as UTF-8."
        )
    except yaml.MarkedYAMLError as error:
        problems.append(f"--config {path} is not valid YAML{_syntax_error(error)}.")
    except (yaml.YAMLError, ValueError, TypeError, RuntimeError) as error:
        problems.append(f"--config {path} cannot be used: {str(error).splitlines()[0]}.")
    return []


def _read(data: bytes, path: str, problems: list[str]) -> Iterator[FlagUse]:
    loader = _Loader("")
    documents = [node for node in yaml.compose_all(data, _Loader) if node.tag != _NULL]
    for document in documents:
        if len(documents) > 1 or not isinstance(document, yaml.MappingNode):
            raise ValueError("it must be one mapping, with lines such as `port: 8000`")
        loader.flatten_mapping(document)
        for key, node in document.value:
            where = f" ({path}, line {key.start_mark.line + 1})"
            typed, _, inner = str(key.value).lstrip("-").partition(".")
            name = _SHORTS.get(typed, typed.replace("-", "_"))
            is_negated = name.startswith("no_") and TAKES.get(name[3:]) == "switch"
            name = name[3:] if is_negated else name
            if name not in TAKES:
                problems.append(unknown_flag(flag(name), map(flag, TAKES), where))
            elif node.tag == _NULL and not inner:
                if TAKES[name] == "switch" or (name in SETTINGS and SETTINGS[name].title == "Security"):
                    problems.append(f"{flag(name)}{where} has no value; give one, or remove the line.")
            elif isinstance(node, yaml.MappingNode) and TAKES[name] != "json":
                problems.append(f"{flag(name)}{where} takes no mapping; quote a value that starts with {{.")
            else:
                yield FlagUse(name, _texts(node, loader, is_json=bool(inner)), inner, is_negated, where)


def _texts(node: yaml.Node, loader: _Loader, is_json: bool) -> list[str]:
    if isinstance(node, yaml.ScalarNode) and not is_json:
        return [node.value]
    is_list = isinstance(node, yaml.SequenceNode) and not is_json
    if is_list and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    return [json.dumps(loader.construct_document(node), ensure_ascii=False)]


def _syntax_error(error: yaml.MarkedYAMLError) -> str:
    """Describe a syntax error without PyYAML's quotation of the line, which may hold a key."""
    mark = error.problem_mark
    text = f" at line {mark.line + 1}: {error.problem}" if mark else f": {error.problem}"
    if error.context_mark:
        text += f" ({error.context} at line {error.context_mark.line + 1})"
    if "'\\t'" in text:
        return f"{text}; replace tabs with spaces"
    # After a character that only looks like a space, PyYAML fails further on.
    before = mark.buffer[: mark.pointer].removeprefix("\ufeff") if mark and mark.buffer else ""
    if character := _invisible(before):
        line = before.count("\n", 0, before.index(character)) + 1
        text += f"; line {line} has {_describe(character)}"
    return text


def _invisible(text: str) -> str | None:
    """The first character that shows as a space or as nothing, but is text to YAML."""
    return next((one for one in text if one != " " and unicodedata.category(one) in ("Zs", "Cf")), None)


def _describe(character: str) -> str:
    return f"U+{ord(character):04X} ({unicodedata.name(character, 'a control character').lower()})"


def _refuse(node: yaml.Node, problem: str) -> NoReturn:
    raise ValueError(f"line {node.start_mark.line + 1} {problem}")
