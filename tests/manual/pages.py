"""Reads the manual: its examples, tables, links and anchors."""

import re
import shlex
from collections import Counter
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    str(path.relative_to(ROOT)) for pattern in ("*.md", "docs/**/*.md") for path in ROOT.glob(pattern)
)

_FENCED = re.compile(r"^ *(```+|~~~+)(.*)\n((?:.*\n)*?) *\1$", re.MULTILINE)


class Example(NamedTuple):
    """One command of a shell block, or the whole of any other block."""

    place: str
    language: str
    text: str


def read(page):
    return (ROOT / page).read_text()


def prose(text):
    return _FENCED.sub("", text)


def examples(page, text):
    found = []
    for block in _FENCED.finditer(text):
        language, body, line = block[2].strip(), dedent(block[3]), text.count("\n", 0, block.start()) + 2
        if language == "diff":  # what the reader ends up with
            language, body = "sh", re.sub(r"(?m)^(-.*|[+ ])", "", body)
        parts = _commands(body) if language == "sh" and "() {" not in body else [(0, body)]
        found += [Example(f"{page}:{line + offset}", language, part.strip()) for offset, part in parts]
    return found


def _commands(script):
    """Each with the number of its first line, and without its comment."""
    lines, start = script.splitlines(), 0
    for end in range(1, len(lines) + 1):
        command = "\n".join(lines[start:end]).replace("\\\n", "")
        try:
            words = shlex.split(command, comments=True)
        except ValueError:  # a quote is open, or a backslash ends the line
            words = ["|"]
        if words[-1:] in (["|"], ["&&"]) and end < len(lines):
            continue
        if words:
            yield start, re.sub(r"\s+# .*$", "", command)
        start = end


def section(page, title):
    return read(page).split(f"# {title}\n")[1].split("\n#")[0]


def table(page, title):
    lines = [line for line in section(page, title).splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def spans(text):
    """What stands between backticks, outside the blocks."""
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(text))]


def links(text):
    return re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]+`", "", prose(text)))


def anchors(text):
    """As GitHub makes them."""
    titles = re.findall(r"(?m)^#+ (.*)", prose(text))
    slugs = Counter(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}
