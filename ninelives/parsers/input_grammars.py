"""Holds a custom tool's text to its grammar. It runs only in the grammar sandbox and the worker.

The text stands inside a call, escaped as JSON or before an end tag. llguidance can do either to a regex, and
neither to a grammar, so Lark is rewritten as one regex. A rule that nests is unrolled to a limited depth.
"""

import json
import re
from typing import Literal, NamedTuple

import msgspec

MAX_PATTERN_CHARS = 1 << 18
MAX_UNROLLED_CHARS = 1 << 16  # past this, or at this depth, a rule that nests is unrolled no further
MAX_DEPTH = 32

_TOKEN = re.compile(
    r"""(?P<skipped>[ \t\r]+|(?://|\#)[^\n]*|->[ \t]*\w+|\n\s*(?=\|))
    |(?P<string>"(?:[^"\\\n]|\\.)*"i?)|(?P<regex>/(?:[^/\\]|\\.)+/[imsux]*)
    |(?P<count>~[ \t]*\d+(?:[ \t]*\.\.[ \t]*\d+)?|\{\d*,?\d*\})
    |(?P<name>%?[A-Za-z_][\w-]*)|\.\.|\.-?\d+|[\s\S]""",
    re.VERBOSE,
)
_DIGITS = "[0-9]+"
_DECIMAL = r"[0-9]+\.[0-9]*|\.[0-9]+"
_FLOAT = f"{_DIGITS}[eE][+-]?{_DIGITS}|(?:{_DECIMAL})(?:[eE][+-]?{_DIGITS})?"
_COMMON = {  # what `%import common.NAME` gives
    "DIGIT": "[0-9]", "HEXDIGIT": "[0-9a-fA-F]", "INT": _DIGITS, "SIGNED_INT": f"[+-]?{_DIGITS}",
    "DECIMAL": _DECIMAL, "FLOAT": _FLOAT, "SIGNED_FLOAT": f"[+-]?(?:{_FLOAT})",
    "NUMBER": f"{_FLOAT}|{_DIGITS}", "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|{_DIGITS})",
    "LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]", "LETTER": "[A-Za-z]", "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*", "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"', "CR": r"\r", "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+", "WS_INLINE": r"[ \t]+", "WS": r"[ \t\f\r\n]+", "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*", "SQL_COMMENT": r"--[^\n]*", "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
}  # fmt: skip
_IGNORED = "%ignore"  # the name under which those expressions are kept


class InputGrammar(msgspec.Struct, frozen=True):
    syntax: Literal["lark", "regex"]
    definition: str


class _Node(NamedTuple):
    kind: Literal["regex", "name", "all", "any", "repeat"]
    text: str = ""  # the regex, the name or the quantifier
    parts: tuple["_Node", ...] = ()


def quoted_input_rule(grammar: InputGrammar) -> str:
    """The Lark expression for the text as a JSON string. Raises ValueError."""
    return f"%json {json.dumps({'type': 'string', 'pattern': f'^(?:{_pattern(grammar)})$'})}"


def raw_input_rule(grammar: InputGrammar, end: str) -> str:
    """The Lark expression for the text as it is, and then `end`, which it cannot hold. Raises ValueError."""
    from llguidance import regex_to_lark

    text, tag = regex_to_lark(_pattern(grammar), "dw"), regex_to_lark(_literal(end))
    return f"%lark {{\nstart: TEXT\nTEXT: (/{text}/ & ~/(?s:.*){tag}(?s:.*)/) /{tag}/\n}}"


def _pattern(grammar: InputGrammar) -> str:
    if grammar.syntax == "regex":
        return _unanchored(grammar.definition)
    try:
        return _unrolled(_LarkReader(grammar.definition).rules())
    except ValueError as error:
        raise ValueError(f"the grammar of a custom tool cannot be used: {error}") from None


def _unrolled(rules: dict[str, _Node]) -> str:
    """Each pass puts the patterns so far in place of their names. Without recursion the first is final."""
    order = _dependencies_first(rules)
    patterns: dict[str, str | None] = {}  # None matches nothing
    for _ in range(MAX_DEPTH):
        earlier, start = dict(patterns), patterns.get("start")
        limit = MAX_PATTERN_CHARS if start is None else MAX_UNROLLED_CHARS
        try:
            for name in order:
                is_rule = name != _IGNORED and not _is_terminal(name)
                patterns[name] = _written(rules[name], patterns, limit, skips=is_rule)
        except OverflowError:
            if start is None:
                raise ValueError(f"its rules come to over {limit} characters when written out") from None
            patterns = earlier
        if patterns == earlier:
            break
    if (start := patterns["start"]) is None:
        raise ValueError("its rule start matches no text")
    return f"{start}(?:{ignored})*" if (ignored := patterns.get(_IGNORED)) else start


def _with_loops(name: str, rule: _Node) -> _Node:
    """A rule that begins or ends with itself is a list, and needs no unrolling to have any length."""
    itself = _Node("name", name)
    heads, bases, tails = [], [], []
    for choice in rule.parts:
        if choice.parts[:1] == (itself,):
            tails.append(_Node("all", parts=choice.parts[1:]))
        elif choice.parts[-1:] == (itself,):
            heads.append(_Node("all", parts=choice.parts[:-1]))
        else:
            bases.append(choice)
    before, base, after = (_Node("any", parts=tuple(choices)) for choices in (heads, bases, tails))
    return _Node("all", parts=(_Node("repeat", "*", (before,)), base, _Node("repeat", "*", (after,))))


def _dependencies_first(rules: dict[str, _Node]) -> list[str]:
    seen, order = set(), []

    def visit(node: _Node) -> None:
        if node.kind == "name" and node.text not in seen:
            if node.text not in rules:
                raise ValueError(f"it does not define {node.text}")
            seen.add(node.text)
            visit(rules[node.text])
            order.append(node.text)
        for part in node.parts:
            visit(part)

    for name in [_IGNORED, "start"] if _IGNORED in rules else ["start"]:
        visit(_Node("name", name))
    return order


def _written(node: _Node, patterns: dict[str, str | None], limit: int, *, skips: bool) -> str | None:
    """A regex that may stand beside others. With `skips`, what is ignored may come before each terminal."""
    if node.kind in ("regex", "name"):
        leaf = node.text if node.kind == "regex" else patterns.get(node.text)
        is_terminal = node.kind == "regex" or _is_terminal(node.text)
        ignored = patterns.get(_IGNORED) if skips and is_terminal else None
        return f"(?:{ignored})*{leaf}" if ignored and leaf is not None else leaf
    parts, size = [], 0
    for part in node.parts:
        if (text := _written(part, patterns, limit, skips=skips)) is not None:
            parts.append(text)
            if (size := size + len(text)) > limit:
                raise OverflowError
    if node.kind == "all":
        return "".join(parts) if len(parts) == len(node.parts) else None
    if node.kind == "any":
        return f"(?:{'|'.join(parts)})" if len(parts) > 1 else next(iter(parts), None)
    if parts:
        return f"(?:{parts[0]}){node.text}"
    return "" if node.text.startswith(("?", "*", "{0")) else None


def _is_terminal(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


def _literal(text: str) -> str:
    return "".join(char if char.isalnum() or ord(char) > 0x7F else f"\\x{ord(char):02x}" for char in text)


def _unanchored(regex: str) -> str:
    """Drop a regex's anchors.

    It matches its whole text anyway, and an anchor could not stand among other regexes.
    """
    return re.sub(r"^(\(\?[a-z]+\))?\^|(?<!\\)((?:\\\\)*)\$$", r"\1\2", regex)


class _LarkReader:
    """Reads the part of Lark that OpenAI's custom tools take."""

    def __init__(self, text: str) -> None:
        found = (one for one in _TOKEN.finditer(f"{text}\n") if one.lastgroup != "skipped")
        self._unread = [(one.lastgroup or "", one[0]) for one in found][::-1]

    def rules(self) -> dict[str, _Node]:
        rules: dict[str, _Node] = {}
        while self._unread:
            if self._accept("\n", "?", "!"):
                continue
            name = self._take("name")
            if name == "%import":
                rules |= self._imports()
            elif name == _IGNORED:
                rules[name] = _Node("any", parts=(*rules.get(name, _Node("any")).parts, self._choices()))
            else:
                if re.fullmatch(r"\.-?\d+", self._unread[-1][1]):
                    self._unread.pop()  # a priority
                self._expect(":")
                rules[name] = _with_loops(name, self._choices())
            self._expect("\n")
        return rules

    def _imports(self) -> dict[str, _Node]:
        self._expect("common")
        self._expect(".", "(")
        names = [self._take("name")]
        while self._accept(","):
            names.append(self._take("name"))
        self._accept(")")
        if unknown := set(names) - _COMMON.keys():
            raise ValueError(f"common has no terminal {min(unknown)}")
        return {name: _Node("regex", f"(?:{_COMMON[name]})") for name in names}

    def _choices(self) -> _Node:
        choices: list[list[_Node]] = [[]]
        while self._unread[-1][1] not in ("\n", ")", "]"):
            if self._accept("|"):
                choices.append([])
            else:
                choices[-1].append(self._repeated(self._atom()))
        return _Node("any", parts=tuple(_Node("all", parts=tuple(one)) for one in choices))

    def _repeated(self, atom: _Node) -> _Node:
        if self._unread[-1][0] == "count":
            count = re.sub(r"[~{}\s]", "", self._take("count")).replace("..", ",")
            return _Node("repeat", f"{{0{count}}}" if count.startswith(",") else f"{{{count}}}", (atom,))
        quantifier = self._accept("?", "*", "+")
        return _Node("repeat", quantifier, (atom,)) if quantifier else atom

    def _atom(self) -> _Node:
        if opener := self._accept("(", "["):
            inner = self._choices()
            self._expect(")" if opener == "(" else "]")
            return inner if opener == "(" else _Node("repeat", "?", (inner,))
        kind = self._unread[-1][0]
        if kind == "regex":
            regex, _, flags = self._take(kind)[1:].rpartition("/")
            return _Node("regex", f"(?{flags}:{_unanchored(regex)})")
        if kind != "string":
            return _Node("name", self._take("name"))
        ignores_case = self._unread[-1][1].endswith("i")
        text = self._string()
        if self._accept(".."):
            return _Node("regex", f"[{text}-{self._string()}]")
        return _Node("regex", f"(?i:{text})" if ignores_case else text)

    def _string(self) -> str:
        written = re.sub(r"\\x|\\.", lambda one: r"\u00" if one[0] == r"\x" else one[0], self._take("string"))
        return _literal(json.loads(written.removesuffix("i"), strict=False))

    def _accept(self, *texts: str) -> str:
        return self._unread.pop()[1] if self._unread[-1][1] in texts else ""

    def _expect(self, *texts: str) -> None:
        if not self._accept(*texts):
            raise ValueError(f"it has {self._unread[-1][1]!r:.40} where {texts[0]!r} belongs")

    def _take(self, kind: str) -> str:
        if self._unread[-1][0] != kind:
            raise ValueError(f"it has {self._unread[-1][1]!r:.40} where a {kind} belongs")
        return self._unread.pop()[1]
