"""The tables in docs/library.md and docs/tools.md say what the code does."""

import json
import re
from pathlib import Path

import msgspec

from ninelives.lifecycle import grammars, options
from ninelives.text.grammars.helper import MAX_MASK_S
from ninelives.text.grammars.recipe import KINDS, MAX_RECIPE_CHARS
from ninelives.text.grammars.trial import MAX_MEMORY_BYTES

DOCS = Path(__file__).parents[2] / "docs"


def table(page, title):
    section = (DOCS / page).read_text().split(f"# {title}\n")[1].split("\n#")[0]
    lines = [line for line in section.splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:]]


def test_the_option_table_has_every_default_and_bound():
    rows, fields = table("library.md", "Options"), msgspec.structs.fields(options.Options)
    defaults = msgspec.structs.asdict(options.Options())
    assert [row[:2] for row in rows] == [[f"`{name}`", f"`{json.dumps(v)}`"] for name, v in defaults.items()]
    for field, row in zip(fields, rows, strict=True):
        bounds = re.findall(r"(?:[gl][et]|_length)=(-?\d{1,9})[,)]", repr(field.type))
        assert set(bounds) <= set(re.findall(r"-?\d+", row[2])), field.name


def test_the_kinds_and_limits_of_grammars_match_the_code():
    assert tuple(row[0].strip("`") for row in table("tools.md", "Structured output")) == KINDS
    assert [float(row[1].split()[0]) for row in table("tools.md", "Bad grammars")] == [
        MAX_RECIPE_CHARS,
        options.MAX_RECIPES_CHARS,
        grammars.SLOW_S,
        MAX_MASK_S,
        MAX_MEMORY_BYTES >> 20,
        grammars.MAX_WAITING,
        grammars.QUEUE_S,
        grammars.MAX_COMPILE_S,
    ]
