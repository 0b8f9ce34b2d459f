"""Rewrites as JSON what a model wrote as a Python literal, or as JSON with raw line breaks in its strings."""

import json
import re
import sys

WORDS = {"True": "true", "False": "false", "None": "null"}
HEX_DIGITS = {"x": 2, "u": 4, "U": 8}  # after each letter of an escape

_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in (*range(32), ord('"'))}
_ESCAPE_OR_TEXT = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|[^\\]+", re.DOTALL)
# A string that is never closed takes the rest, so that nothing is scanned twice.
_TOKEN = re.compile(
    r"""(?P<quote>'''|\"\"\"|['"])(?P<body>(?:\\.|(?!(?P=quote)).)*+)(?P<end>(?P=quote))?"""
    r"|(?P<key>(?<=[{,])\s*+-?\d++(?=\s*+:))|,(?=\s*+[\])}])|[()]|[A-Za-z]+",
    re.DOTALL,
)
_REPLACED = WORDS | {"(": "[", ")": "]", ",": ""}


def escape_text(text: str) -> str:
    """Text with no backslash, as the inside of a JSON string."""
    return text.translate(_ESCAPES)


def convert_escape(escape: str) -> str:
    r"""What follows a backslash, as JSON. An escape that means nothing, as `\d`, keeps its backslash."""
    if escape in ('"', "\\", "/", "b", "f", "n", "r", "t") or (len(escape) > 1 and escape[0] == "u"):
        return "\\" + escape
    if len(escape) > 1 and (code := int(escape[1:], 16)) <= sys.maxunicode:
        return json.dumps(chr(code))[1:-1]
    return "'" if escape == "'" else "\\\\" + escape_text(escape)


def to_json(text: str) -> str:
    """JSON comes back as it is. The result is not JSON if the text was no literal."""
    return _TOKEN.sub(_convert_token, text)


def _convert_token(token: re.Match[str]) -> str:
    if token["key"]:
        return f'"{token["key"].strip()}"'
    if not token["end"]:
        return _REPLACED.get(token[0], token[0])
    body = _ESCAPE_OR_TEXT.sub(
        lambda part: convert_escape(part[1]) if part[1] else escape_text(part[0]), token["body"]
    )
    return f'"{body}"'
