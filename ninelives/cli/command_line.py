"""Turns a parsed command line into settings. Whatever is wrong with it is told in one error."""

import argparse
import os
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ninelives.cli.flags import SETTINGS, TAKES, read_value
from ninelives.cli.foreign import FOREIGN
from ninelives.cli.parser import FlagUse
from ninelives.cli.values import counts, set_key
from ninelives.config.declarations import Settings, flag, read_settings
from ninelives.config.generation import GENERATION_KEYS
from ninelives.config.server_settings import ServerSettings
from ninelives.config.settings import EngineSettings
from ninelives.errors import StartupError

_NAME_A_MODEL = "Name a model, before the flags: a hub id or a folder."


class CommandLine(NamedTuple):
    model: str
    engine: EngineSettings
    server: ServerSettings
    notices: list[str]


def read_command_line(arguments: argparse.Namespace, *, takes_model_flag: bool = False) -> CommandLine:
    """The command line beats `--config`, which beats the defaults. Raises StartupError."""
    flags = _FlagValues(arguments.problems)
    given: list[FlagUse] = arguments.given
    for path in (one.values[0] for one in given if one.name == "config"):
        from ninelives.cli.config_file import read_config  # most command lines need no YAML

        flags.apply(read_config(path, flags.problems))
    flags.apply(one for one in given if one.name != "config")
    if any(one.name == "model" for one in given):
        if not takes_model_flag:
            flags.notices.append("--model works, but the model belongs right after the command.")
        if arguments.positional_model not in (None, flags.values.get("model")) and not arguments.problems:
            flags.problems.append("The model is named twice; drop --model.")
    model = arguments.positional_model or flags.values.get("model")
    if not model and not flags.problems:  # or an unknown flag may have taken it for its value
        flags.problems.append(_NAME_A_MODEL)
    engine, server = flags.settings(EngineSettings), flags.settings(ServerSettings)
    flags.check_foreign_flags()
    if flags.problems:
        raise StartupError(" ".join(dict.fromkeys(flags.problems)))
    notices = dict.fromkeys([*flags.notices, *_no_effect_notices(str(model), engine, server)])
    return CommandLine(str(model), engine, server, list(notices))


def read_flags(arguments: argparse.Namespace) -> tuple[EngineSettings, ServerSettings]:
    """For a command that takes some of the settings, and no model or file. Raises StartupError."""
    flags = _FlagValues(arguments.problems)
    flags.apply(arguments.given)
    settings = flags.settings(EngineSettings), flags.settings(ServerSettings)
    if flags.problems:
        raise StartupError(" ".join(dict.fromkeys(flags.problems)))
    return settings


def _no_effect_notices(model: str, engine: EngineSettings, server: ServerSettings) -> Iterator[str]:
    if engine.revision and os.path.isdir(model):  # noqa: PTH112 (pathlib raises where it cannot read)
        yield "--revision has no effect: the model is a folder."
    if engine.tokenizer_revision and os.path.isdir(engine.tokenizer or model):  # noqa: PTH112
        yield "--tokenizer-revision has no effect: the tokenizer is a folder."
    if server.uds and server.host:
        yield "--host has no effect beside --uds."
    for name in ("response_ttl", "response_quota"):
        if server.state_dir == "none" and getattr(server, name) != getattr(ServerSettings(), name):
            yield f"{flag(name)} has no effect beside --state-dir none."
    if engine.load_format == "fastsafetensors":
        yield "--load-format fastsafetensors reads the same files with the usual loader."
    if engine.reasoning_parser == "minimax_m2_append_think":
        yield "--reasoning-parser minimax_m2_append_think sets the thinking apart, as minimax_m2 does."
    if engine.load_format == "mistral":
        yield "--load-format mistral reads the same weights from the files in transformers' format."
    if engine.load_format == "rfork":
        yield "--load-format rfork asks no peer: the weights come from the model's files."
    if ignored := [key for key in engine.override_generation_config or {} if key not in GENERATION_KEYS]:
        yield f"As in vLLM, these keys of --override-generation-config have no effect: {', '.join(ignored)}."
    for name in ("allowed_methods", "allowed_headers", "allow_credentials"):
        if getattr(server, name) and not server.allowed_origins:
            yield f"{flag(name)} has no effect: CORS is off without --allowed-origins."


class _FlagValues:
    def __init__(self, problems: Iterable[str]) -> None:
        self.values: dict[str, Any] = {}
        self.problems = list(problems)
        self.notices: list[str] = []

    def apply(self, source: Iterable[FlagUse]) -> None:
        """Lay one source over the last. A dotted key changes one value of what is there."""
        seen = set()
        for one in sorted(source, key=lambda one: bool(one.key)):
            spelling = flag(one.name) + (f".{one.key}" if one.key else "")
            if spelling in seen and not one.key.endswith("+"):
                self.notices.append(f"{spelling} is given more than once; the last one counts.")
            seen.add(spelling)
            try:
                self._apply_one(one)
            except ValueError as error:
                is_secret = one.name not in SETTINGS or SETTINGS[one.name].secret
                shown = "" if is_secret else f", not {' '.join(one.values)!r:.80}"
                self.problems.append(f"{spelling}{one.where} takes {error}{shown}.")

    def _apply_one(self, one: FlagUse) -> None:
        if one.key and TAKES[one.name] != "json":
            raise ValueError("no dotted key")
        if one.key:
            set_key(self.values.setdefault(one.name, {}), one.key, one.values)
        elif one.name == "limit_mm_per_prompt" and "=" in "".join(one.values):  # vLLM once took image=4
            self.values[one.name] = counts(",".join(one.values))
        else:
            value = read_value(one.name, one.values)
            self.values[one.name] = not value if one.is_negated else value

    def settings(self, kind: type[Settings]) -> Settings:
        try:
            return read_settings(kind, {name: self.values.get(name) for name in kind.__struct_fields__})
        except StartupError as error:
            self.problems.append(str(error))
            return kind()

    def check_foreign_flags(self) -> None:
        for name, value in self.values.items():
            row = FOREIGN.get(name)
            if row is None or value is False or (value in row.fine and not row.is_obsolete):
                continue
            if row.is_refused and value not in row.fine + row.harmless:
                shown = f" {value:.40}" if row.fine else ""
                self.problems.append(f"{flag(name)}{shown} is refused: {row.reason}.")
            else:
                keys = f" ({', '.join(value)})" if value and isinstance(value, dict) else ""
                self.notices.append(f"{flag(name)}{keys} has no effect: {row.reason}.")
