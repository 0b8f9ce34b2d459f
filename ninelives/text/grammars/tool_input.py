r"""Rewrites a custom tool's grammar to match its input as a JSON string holds it, with its escapes.

llguidance's lexer never goes back, and every escape begins with a backslash. So after `/.+/` it would take
that of `\n` for the start of a `\t`. A grammar with no recursion therefore becomes one terminal. In any
other, a line break or a tab may be written raw too, which the tool parser then escapes.
"""

import json
import re
from functools import partial
from graphlib import CycleError, TopologicalSorter

import regex

from ninelives.parsers.base import InputGrammar
from ninelives.parsers.schemas.patterns import Pattern, write, write_chars
from ninelives.parsers.schemas.regex_syntax import Chars

_ESCAPED = [*map(chr, range(32)), '"', "\\"]
_STRING = r'"(?:\\.|[^"\\\n])*"'
_LARK_TOKEN = re.compile(
    r"(?P<dropped>(?://|#).*|->[ \t]*\w+)"
    rf"|(?P<low>{_STRING})[ \t]*\.\.[ \t]*(?P<high>{_STRING})|(?P<string>{_STRING})(?P<ignores_case>i\b)?"
    r"|/(?P<regex>(?:\\.|[^/\\\n])+)/(?P<flags>[a-z]*)"
    r"|%import\s+common\s*(?:\.(?P<name>\w+)(?:\s*->\s*(?P<alias>\w+))?|\((?P<names>[^)]*)\))"
    r"|(?P<ignore>%ignore)|(?P<refused>%\w+|[<@&]|~(?!\s*\d))"
    r"|(?:(?<!\S)[?!])?\b(?P<rule>_?[a-z]\w*)(?P<colon>(?:\.\d+)?[ \t]*:)?"
)
# Those of Lark's common terminals that can match a character that JSON escapes.
_COMMON = {
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"',
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"//[^\n]*",
    "C_COMMENT": r"/\*([^*]|\*+[^*/])*\*+/",
    "SQL_COMMENT": r"--[^\n]*",
}


def write_input_grammar(grammar: InputGrammar) -> str:
    """In llguidance's Lark. Raises ValueError for what cannot be rewritten."""
    if grammar.syntax == "regex":
        return f"start: {_terminal(grammar.definition, is_regular=True)}"
    is_regular = _is_regular(grammar.definition)
    rules = _LARK_TOKEN.sub(partial(_rewrite_token, is_regular=is_regular), grammar.definition)
    return f"start: {_as_terminal('start')}\n{rules}" if is_regular else rules


def _is_regular(definition: str) -> bool:
    uses: dict[str, list[str]] = {}
    used: list[str] = []
    for token in _LARK_TOKEN.finditer(definition):
        if token["ignore"]:
            return False
        if token["colon"]:
            used = uses.setdefault(token["rule"], [])
        elif token["rule"]:
            used.append(token["rule"])
    try:
        return set(TopologicalSorter(uses).static_order()) == uses.keys() and "start" in uses
    except CycleError:
        return False


def _as_terminal(rule: str) -> str:
    return f"RULE_{rule.encode().hex().upper()}"


def _rewrite_token(token: re.Match[str], *, is_regular: bool) -> str:
    terminal = partial(_terminal, is_regular=is_regular)
    if token["refused"]:
        raise ValueError(f"a tool's grammar cannot have {token['refused']}")
    if token["dropped"]:
        return ""
    if token["rule"] and is_regular:
        return _as_terminal(token["rule"]) + (":" if token["colon"] else "")
    if token["regex"]:
        return terminal(token["regex"], token["flags"])
    if token["low"]:
        return terminal(f"[{re.escape(_text(token['low']))}-{re.escape(_text(token['high']))}]")
    if token["string"]:
        return terminal(re.escape(_text(token["string"])), token["ignores_case"] or "")
    if not (imported := token["name"] or token["names"]):
        return token[0]
    names = {token["alias"] or name: name for name in map(str.strip, imported.split(","))}
    return "\n".join(
        f"{alias}: {terminal(_COMMON[name])}" if name in _COMMON else f"%import common.{name} -> {alias}"
        for alias, name in names.items()
    )


def _text(literal: str) -> str:
    as_json = re.sub(r"(\\\\)|\\x", lambda found: found[1] or r"\u00", literal)
    try:
        return str(json.loads(as_json, strict=False))
    except ValueError:
        raise ValueError(f"{literal:.60} is not a string") from None


def _terminal(source: str, flags: str = "", *, is_regular: bool) -> str:
    leading = re.match(r"\(\?([isu]+)\)", source)
    body, flags = (source[leading.end() :], flags + leading[1]) if leading else (source, flags)
    try:
        pattern = Pattern(f"^(?{flags}:{body})$", has_unicode_words=True)
    except ValueError as error:
        raise ValueError(f"{source!r:.100} is not a regular expression: {error}") from None
    if not pattern.is_exact:
        raise ValueError(f"{source!r:.100} has a look-around, a backreference or an anchor within it")
    return f"/{write(pattern.whole, partial(_write_escaped, is_regular=is_regular))}/"


def _write_escaped(chars: Chars, *, is_regular: bool) -> str:
    written = write_chars(chars)
    if not chars.is_negated and not chars.properties:
        special = [one for one in _ESCAPED if any(low <= ord(one) <= high for low, high in chars.ranges)]
    else:
        special = regex.findall(written, "".join(_ESCAPED))
    if not special:
        return written
    escapes = [re.escape(json.dumps(one)[1:-1]) for one in special]
    escapes += (json.dumps(one)[1:-1] for one in special if one in "\n\t" and not is_regular)
    return rf'(?:[{written}&&[^\x00-\x1f"\\]]|(?-i:{"|".join(escapes)}))'
