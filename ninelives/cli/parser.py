"""argparse, with vLLM's spellings, errors of one sentence, and a suggestion for an unknown flag."""

import argparse
import difflib
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

_FLAG = re.compile(r"(?P<name>--?[A-Za-z][\w-]*)(?:\.(?P<key>[\w.-]+\+?))?(?:=(?P<value>.*))?", re.DOTALL)
_MARK = "\0"  # no word of a real command line can hold it


class FlagUse(NamedTuple):
    """One use of a flag, as it was typed."""

    name: str
    values: list[str]
    key: str = ""  # what followed a dot
    is_negated: bool = False
    where: str = ""  # for messages, if it came from a file


class RecordFlag(argparse.Action):
    """Adds each use of a flag to `given`, unchecked, so that every problem can be reported at once."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        texts = [values] if isinstance(values, str) else list(values)
        key = ""
        if texts and texts[0].startswith(_MARK):
            _, key, texts[0] = texts[0].split(_MARK, 2)
        elif self.nargs == 0:
            texts = ["true"]
        namespace.given = [
            *namespace.given,
            FlagUse(self.dest, texts, key, (option or "").startswith("--no-")),
        ]


class Parser(argparse.ArgumentParser):
    """A command whose defaults have `problems` gets the unknown words there, to tell with its own."""

    def error(self, message: str) -> NoReturn:
        message = re.sub(r"(?s)^(ambiguous option: [\w-]+)=.*(?= could match)", r"\1", message)  # maybe a key
        self.exit(2, f"{self.prog}: {re.sub(f'=?{_MARK}[^ ]*', '', message)}; see --help.\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        if self._subparsers is not None:
            return super().parse_known_args(args, namespace)
        words = self._normalise(iter(sys.argv[1:] if args is None else args))
        arguments, unknown = super().parse_known_args(list(words), namespace)
        problems = self._describe_unknown(unknown)
        if hasattr(arguments, "problems"):
            arguments.problems = problems
        elif problems:
            self.exit(2, f"{self.prog}: {' '.join(problems)}\n")
        return arguments, []

    def _normalise(self, words: Iterator[str]) -> Iterator[str]:
        known = self._option_string_actions
        for word in words:
            if level := re.fullmatch(r"-O=?(\d?)", word):
                word = f"--optimization-level={level[1] or next(words, '')}"
            if not (match := _FLAG.fullmatch(word)):
                yield word
                continue
            name, key, value = match["name"].replace("_", "-"), match["key"], match["value"]
            if name not in known and not name.startswith("--"):
                name = "-" + name  # argparse would read -revision as -r evision
            if key:
                value = _MARK + key + _MARK + (next(words, "") if value is None else value)
            elif value and value.lower() in ("true", "false") and (negated := self._negation(name)):
                name, value = name if value.lower() == "true" else negated, None
            yield name if value is None else f"{name}={value}"

    def _negation(self, name: str) -> str | None:
        """The `--no-` form of a switch, which may be given by its short name or by a prefix."""
        known = self._option_string_actions
        meant = {known[name]} if name in known else {known[one] for one in known if one.startswith(name)}
        if len(meant) != 1 or name.startswith("--no-"):
            return None
        return next((one for one in meant.pop().option_strings if one.startswith("--no-")), None)

    def _describe_unknown(self, unknown: Sequence[str]) -> list[str]:
        """The words after an unknown flag are taken for its values, and not shown: one may be a key."""
        problems: list[str] = []
        for index, word in enumerate(unknown):
            if match := re.match(r"--?[A-Za-z][\w-]*", word):
                if word[match.end() :].startswith(" "):
                    problems.append(f"{match[0]} and its value are one word; make them two, or join with =.")
                else:
                    problems.append(unknown_flag(match[0], self._option_string_actions))
            elif index == 0:
                problems.append(f"The word {word!r:.80} belongs to no flag; quote a value that has spaces.")
        return problems


def unknown_flag(name: str, known: Iterable[str], where: str = "") -> str:
    bare = {one.lstrip("-"): one for one in known}
    near = difflib.get_close_matches(name.lstrip("-").lower(), bare, 1, cutoff=0.7)
    advice = f"did you mean {bare[near[0]]}?" if near else "see --help."
    return f"There is no flag {name:.80}{where}; {advice}"
