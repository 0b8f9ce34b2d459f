"""A schema's `pattern`: the part of it that a grammar can hold, and the whole of it as a test."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import regex

from ninelives.parsers.schemas.regex_syntax import (
    ANY_CHAR,
    END,
    LOOK_AROUNDS,
    START,
    Assertion,
    Chars,
    Group,
    Node,
    Repeat,
    complement,
    parse,
)

MAX_LISTED_MATCHES = 256

_ANY_TEXT = Repeat(ANY_CHAR, 0, None)
_SURROGATES = (0xD800, 0xDFFF)


class Pattern:
    """Raises ValueError for a text that is no regular expression."""

    def __init__(self, source: str) -> None:
        self.is_exact = True  # `whole` matches no more than the source does
        self._tree = parse(source)
        # What it matches somewhere in, written to match from end to end, with no assertion.
        self.whole = self._relax(_pad(_pad(self._tree, START), END))

    @property
    def for_grammar(self) -> str:
        return f"^{write(self.whole)}$"

    @cached_property
    def compiled(self) -> regex.Pattern[str]:
        try:
            return regex.compile(write(self._tree).replace(r"\b", r"(?a:\b)"), cache_pattern=False)
        except regex.error as error:
            raise ValueError(str(error).partition(" at position")[0]) from None

    def matches(self, text: str) -> bool:
        return self.compiled.search(text) is not None

    def all_matches(self) -> list[str] | None:
        """Every text that matches, or None if they are too many to list."""
        texts = _list_matches(self.whole)
        return texts and [text for text in dict.fromkeys(texts) if self.matches(text)]

    def first_part(self) -> list[str]:
        """Every match begins with one of these."""
        texts = [""]
        if isinstance(self.whole, Group) and self.whole.opener == "(?:" and len(self.whole.branches) == 1:
            for node in self.whole.branches[0]:
                if (longer := _joined(texts, _list_matches(node))) is None:
                    once = node.node if isinstance(node, Repeat) and node.least else ANY_CHAR
                    return _joined(texts, _list_matches(once)) or texts
                texts = longer
        return texts

    def _relax(self, node: Node) -> Node:
        if isinstance(node, Repeat):
            return node._replace(node=self._relax(node.node))
        if isinstance(node, Chars):
            return node
        if isinstance(node, Group) and node.opener not in LOOK_AROUNDS:
            branches = [[self._relax(one) for one in branch] for branch in node.branches]
            return Group("(?i:" if node.opener == "(?i:" else "(?:", branches)
        self.is_exact = False
        return Group("(?:", [[]]) if _takes_nothing(node) else _ANY_TEXT


@lru_cache(maxsize=256)
def read_pattern(source: str) -> Pattern:
    return Pattern(source)


def write_chars(chars: Chars) -> str:
    """Write a class of characters so that Rust and Python read it alike.

    Surrogates are left out, as no text has one and Rust refuses them.
    """
    ranges = complement([*complement(chars.ranges), _SURROGATES])
    if not ranges and not chars.properties:
        return write_chars(ANY_CHAR._replace(is_negated=not chars.is_negated))
    members = "".join(_char(low) + (f"-{_char(high)}" if high > low else "") for low, high in ranges)
    return f"[{'^' if chars.is_negated else ''}{members}{chars.properties}]"


def write(node: Node) -> str:
    if isinstance(node, Chars):
        return write_chars(node)
    if isinstance(node, Assertion):
        return node.text
    if isinstance(node, Repeat):
        return f"(?:{write(node.node)}){{{node.least},{'' if node.most is None else node.most}}}"
    branches = ("".join(map(write, branch)) for branch in node.branches)
    return f"{node.opener}{'|'.join(branches)})"


def _char(code: int) -> str:
    return chr(code) if chr(code).isascii() and chr(code).isalnum() else f"\\U{code:08X}"


def _takes_nothing(node: Node) -> bool:
    if isinstance(node, Assertion):
        return node in (START, END) or node.text in (r"\b", r"\B")
    return isinstance(node, Group) and node.opener in LOOK_AROUNDS


def _pad(group: Group, anchor: Assertion, *, is_anchored: bool = False) -> Group:
    """Take the anchor off one end of each branch, and allow any text at that end of those that lack it."""
    step = 1 if anchor == START else -1
    return group._replace(
        branches=[
            _pad_branch(branch[::step], anchor, is_anchored=is_anchored)[::step] for branch in group.branches
        ]
    )


def _pad_branch(nodes: list[Node], anchor: Assertion, *, is_anchored: bool) -> list[Node]:
    for index, node in enumerate(nodes):
        if node == anchor:
            return [*nodes[:index], *_pad_branch(nodes[index + 1 :], anchor, is_anchored=True)]
        if not _takes_nothing(node):
            if isinstance(node, Group) and _has(node, anchor):
                return [*nodes[:index], _pad(node, anchor, is_anchored=is_anchored), *nodes[index + 1 :]]
            break
    return nodes if is_anchored else [_ANY_TEXT, *nodes]


def _has(node: Node, anchor: Assertion) -> bool:
    if isinstance(node, Group) and not _takes_nothing(node):
        return any(_has(one, anchor) for branch in node.branches for one in branch)
    return node == anchor


def _list_matches(node: Node) -> list[str] | None:
    if isinstance(node, Chars):
        size = sum(high - low + 1 for low, high in node.ranges)
        if node.is_negated or node.properties or size > MAX_LISTED_MATCHES:
            return None
        return [chr(code) for low, high in node.ranges for code in range(low, high + 1)]
    if isinstance(node, Repeat) and node.most is not None and node.most <= MAX_LISTED_MATCHES:
        return _list_branches([[node.node] * count for count in range(node.least, node.most + 1)])
    return _list_branches(node.branches) if isinstance(node, Group) and node.opener == "(?:" else None


def _list_branches(branches: Sequence[Sequence[Node]]) -> list[str] | None:
    found: list[str] = []
    for branch in branches:
        texts = [""]
        for node in branch:
            if (longer := _joined(texts, _list_matches(node))) is None:
                return None
            texts = longer
        if len(found := found + texts) > MAX_LISTED_MATCHES:
            return None
    return found


def _joined(starts: list[str], ends: list[str] | None) -> list[str] | None:
    if ends is None or len(starts) * len(ends) > MAX_LISTED_MATCHES:
        return None
    return [start + end for start in starts for end in ends]
