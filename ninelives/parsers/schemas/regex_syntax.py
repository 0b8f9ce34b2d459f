"""Parses JavaScript's regular expressions, with the forms that Python's and Rust's add to them."""

import re
import sys
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

Ranges = tuple[tuple[int, int], ...]


class Chars(NamedTuple):
    """Matches one character."""

    ranges: Ranges
    properties: str = ""  # such as \p{L}, as Rust and Python write them
    is_negated: bool = False


class Group(NamedTuple):
    opener: str  # in Python's syntax
    branches: "list[list[Node]]"


class Repeat(NamedTuple):
    node: "Node"
    least: int
    most: int | None


class Assertion(NamedTuple):
    """An anchor, a word boundary or a backreference, in Python's syntax."""

    text: str


Node: TypeAlias = Chars | Group | Repeat | Assertion

START, END = Assertion(r"\A"), Assertion(r"\Z")
ANY_CHAR = Chars(((0, sys.maxunicode),))
LOOK_AROUNDS = ("(?=", "(?!", "(?<=", "(?<!")


def _ranges(*pairs: str) -> Ranges:
    return tuple((ord(pair[0]), ord(pair[-1])) for pair in pairs)


_DIGIT, _WORD = _ranges("09"), _ranges("09", "AZ", "_", "az")
_SPACE = _ranges("\t\r", *" \xa0\u1680", "\u2000\u200a", "\u2028\u2029", *"\u202f\u205f\u3000\ufeff")
_SHORTHANDS = {"d": _DIGIT, "w": _WORD, "s": _SPACE}
_POSIX = {
    "alpha": _ranges("AZ", "az"),
    "alnum": _ranges("09", "AZ", "az"),
    "digit": _DIGIT,
    "lower": _ranges("az"),
    "upper": _ranges("AZ"),
    "space": _ranges("\t\r", " "),
    "punct": _ranges("!/", ":@", "[`", "{~"),
    "xdigit": _ranges("09", "AF", "af"),
}
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "0": "\0", "b": "\b"}
_DOT = Chars(_ranges("\n", "\r", "\u2028\u2029"), is_negated=True)
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def parse(pattern: str) -> Group:
    """Raises ValueError for what is no regular expression."""
    return _Parser(pattern).parse()


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in sorted(ranges):
        gaps += [(start, low - 1)] if low > start else []
        start = max(start, high + 1)
    return (*gaps, (start, sys.maxunicode)) if start <= sys.maxunicode else tuple(gaps)


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._pattern = pattern
        self._position = 0
        self._dot = _DOT

    def parse(self) -> Group:
        flags = self._accept(r"\(\?([isu]+)\)")
        group = self._group(flags[1] if flags else "")
        if self._position < len(self._pattern):
            raise ValueError("it has an unopened parenthesis")
        return group

    def _accept(self, expression: str) -> re.Match[str] | None:
        if match := re.compile(expression, re.DOTALL).match(self._pattern, self._position):
            self._position = match.end()
        return match

    def _next(self) -> str:
        self._position += 1
        return self._pattern[self._position - 1 : self._position]

    def _group(self, flags: str, opener: str = "(?:") -> Group:
        outer_dot = self._dot
        self._dot = ANY_CHAR if "s" in flags else outer_dot
        branches: list[list[Node]] = [[]]
        while not self._accept(r"(?=\))|\Z"):
            if self._accept(r"\|"):
                branches.append([])
            elif count := self._accept(r"(?:([*+?])|\{(\d+)(,(\d*))?\})[?+]?"):
                if not branches[-1]:
                    raise ValueError("it has nothing to repeat")
                branches[-1].append(Repeat(branches[-1].pop(), *_bounds(count)))
            else:
                branches[-1].append(self._atom())
        self._dot = outer_dot
        return Group("(?i:" if "i" in flags else opener, branches)

    def _atom(self) -> Node:
        character = self._next()
        if character == "(":
            return self._parenthesis()
        if character == "[":
            return self._class()
        if character != "\\":
            special: dict[str, Node] = {"^": START, "$": END, ".": self._dot}
            return special.get(character) or Chars(_ranges(character))
        if found := self._accept(r"[AzZbB]|[1-9]\d*"):
            return END if found[0] == "z" else Assertion("\\" + found[0])
        if found := self._accept(r"k<(\w+)>"):
            return Assertion(f"(?P={found[1]})")
        return self._escape()

    def _parenthesis(self) -> Node:
        if found := self._accept(r"\?P=\w+\)"):
            return Assertion("(" + found[0])
        if found := self._accept(r"\?P?<(\w+)>"):
            group = self._group("", f"(?P<{found[1]}>")
        elif found := self._accept(r"\?<?[=!]"):
            group = self._group("", "(" + found[0])
        elif found := self._accept(r"\?([isu]*):"):
            group = self._group(found[1])
        elif self._accept(r"\?"):
            raise ValueError("it has a kind of group or a flag that JavaScript lacks")
        else:
            group = self._group("", "(")
        if not self._accept(r"\)"):
            raise ValueError("it has an unclosed parenthesis")
        return group

    def _class(self) -> Chars:
        is_negated = bool(self._accept(r"\^"))
        ranges: list[tuple[int, int]] = []
        properties = ""
        while not self._accept(r"\]"):
            members = [self._member()]
            if self._accept(r"-(?!\])"):
                members += [Chars(_ranges("-")), self._member()]
                low, high = _single(members[0]), _single(members[2])
                if low is not None and high is not None:
                    if low > high:
                        raise ValueError("it has a range that runs backwards")
                    members = [Chars(((low, high),))]
            for member in members:
                ranges += member.ranges
                properties += member.properties
        return Chars(tuple(ranges), properties, is_negated)

    def _member(self) -> Chars:
        if found := self._accept(rf"\[:({'|'.join(_POSIX)}):\]"):
            return Chars(_POSIX[found[1]])
        if not (character := self._next()):
            raise ValueError("it has an unclosed bracket")
        return self._escape() if character == "\\" else Chars(_ranges(character))

    def _escape(self) -> Chars:
        if found := self._accept(r"[pP](\{[\w= -]+\}|[A-Z])"):
            return Chars((), "\\" + found[0])
        if found := self._accept(r"(?i)u(d[89ab][\da-f]{2})\\u(d[c-f][\da-f]{2})"):
            return Chars(_ranges(bytes.fromhex(found[1] + found[2]).decode("utf-16-be")))
        if found := self._accept(r"x[\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8}|[ux]\{[\da-fA-F]{1,6}\}"):
            return Chars(_ranges(chr(int(found[0][1:].strip("{}"), 16))))
        if found := self._accept(r"c([A-Za-z])"):
            return Chars(_ranges(chr(ord(found[1]) % 32)))
        if not (character := self._next()):
            raise ValueError("it ends in a backslash")
        if ranges := _SHORTHANDS.get(character.lower()):
            return Chars(ranges if character.islower() else complement(ranges))
        return Chars(_ranges(_CONTROLS.get(character, character)))


def _bounds(count: re.Match[str]) -> tuple[int, int | None]:
    if count[1]:
        return _COUNTS[count[1]]
    least, most = int(count[2]), count[4] if count[3] else count[2]
    if most and int(most) < least:
        raise ValueError("it has a count that runs backwards")
    return least, int(most) if most else None


def _single(chars: Chars) -> int | None:
    is_single = len(chars.ranges) == 1 and chars.ranges[0][0] == chars.ranges[0][1]
    return chars.ranges[0][0] if is_single else None
