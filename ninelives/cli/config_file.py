"""Reads `--config`: a YAML file of flags, however it was saved."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path

import yaml

from ninelives.cli.flags import SETTINGS, TAKES
from ninelives.cli.foreign import FOREIGN
from ninelives.cli.parser import FlagUse, unknown_flag
from ninelives.config.settings import flag

MAX_FILE_BYTES = 1 << 20

_NULL = "tag:yaml.org,2002:null"
_UNREADABLE = "\N{REPLACEMENT CHARACTER}"
_CURLY_QUOTES = tuple("\u2018\u201c\u201e\u00ab")
_GAPS = re.compile(r"^\s*(-\s+)?([\w.+-]+\s*:\s+)?|\s(?=#)")  # before a value, and before a comment
_SHORTS = {row.short[1:]: name for name, row in (SETTINGS | FOREIGN).items() if row.short}
_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


class _Loader(yaml.SafeLoader):
    """Reads as JSON would where YAML 1.1 surprises: 1e6 is a number, and a date is text."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), None)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def read_config(path: str, problems: list[str]) -> list[FlagUse]:
    """A scalar is handed on as it was typed, so that the name `1.10` or the key `0123` is no number."""
    try:
        return list(_read(_text(path), path, problems))
    except OSError as error:
        problems.append(f"--config {path} cannot be read: {error.strerror}.")
    except yaml.MarkedYAMLError as error:
        line = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problems.append(f"--config {path} is not valid YAML{line}: {error.problem}.")
    except (yaml.YAMLError, ValueError, TypeError, RuntimeError) as error:
        problems.append(f"--config {path} cannot be used: {str(error).splitlines()[0]}.")
    return []


def _text(path: str) -> str:
    with Path(path).expanduser().open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is over the limit of {MAX_FILE_BYTES} bytes")
    encoding = next((name for marks, name in _MARKS if data.startswith(marks)), "utf-8")
    # A comment in another encoding does no harm. A value is refused where it is read.
    text = data.decode(encoding, errors="replace").replace("\ufeff", "").rstrip("\x1a\0")
    return "\n".join(_with_plain_spaces(re.split(r"\r*\n|\r", text)))


def _with_plain_spaces(lines: list[str]) -> Iterator[str]:
    """Editors and web pages leave tabs and no-break spaces where YAML takes only spaces."""
    block_depth = None  # of the key whose block of text this is, in which every character counts
    for line in lines:
        depth = len(line) - len(line.lstrip())
        if block_depth is not None and (depth > block_depth or not line.strip()):
            yield line
            continue
        line = _GAPS.sub(lambda gap: re.sub(r"\s", " ", gap[0]), line.rstrip())
        block_depth = depth if re.search(r": +[|>][-+\d]*( +#.*)?$", line) else None
        yield line


def _read(text: str, path: str, problems: list[str]) -> Iterator[FlagUse]:
    loader = _Loader("")
    documents = [node for node in yaml.compose_all(text, _Loader) if node.tag != _NULL]
    for document in documents:
        if len(documents) > 1 or not isinstance(document, yaml.MappingNode):
            raise ValueError("it must be one mapping, with lines such as `port: 8000`")
        loader.flatten_mapping(document)
        for key, node in document.value:
            where = f" ({path}, line {key.start_mark.line + 1})"
            typed, _, inner = str(key.value).strip().lstrip("-").partition(".")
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
            elif fault := _fault(texts := _texts(node, loader, is_json=bool(inner))):
                problems.append(f"{flag(name)}{where} {fault}.")
            else:
                yield FlagUse(name, texts, inner, is_negated, where)


def _texts(node: yaml.Node, loader: _Loader, is_json: bool) -> list[str]:
    if isinstance(node, yaml.ScalarNode) and not is_json:
        return [node.value]
    is_list = isinstance(node, yaml.SequenceNode) and not is_json
    if is_list and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    return [json.dumps(loader.construct_document(node), ensure_ascii=False)]


def _fault(texts: list[str]) -> str:
    if any(_UNREADABLE in text for text in texts):
        return "is not UTF-8; save the file as UTF-8"
    if any(text.startswith(_CURLY_QUOTES) for text in texts):
        return "is in curly quotes; use straight ones"
    return ""
