"""JavaScript itself says what a pattern matches."""

import json
import random
import shutil
import subprocess
from itertools import product

import pytest

from ninelives.parsers.schemas.patterns import Pattern
from tests.parsers.schemas.walking import compile_spec, format_spec

ATOMS = [*"ab-.^$|]}{", *(f"\\{escape}" for escape in [*"dWsb./n", "x61"])]
ATOMS += (f"[{members}]" for members in ("^", "", "[a", r"^\]a", r"\w-.", "a&&b", r"^\D1", "--1"))
COUNTS = ["", "", "", "*", "+?", "?", "{2}", "{1,}"]
TEXTS = ["".join(letters) for size in range(4) for letters in product("ab1-[\n", repeat=size)]
ORACLE = """
const [patterns, texts] = JSON.parse(require("fs").readFileSync(0));
const run = (pattern) => {
  try { return texts.map((text) => RegExp(pattern).test(text)) } catch { return null }
};
console.log(JSON.stringify(patterns.map(run)));
"""


def draw(rng, depth=2):
    def atom():
        if depth and rng.random() < 0.25:
            return f"{rng.choice(['(', '(?:', '(?=', '(?!', '(?<!'])}{draw(rng, depth - 1)})"
        return rng.choice(ATOMS)

    body = "".join(atom() + rng.choice(COUNTS) for _ in range(rng.randint(1, 3)))
    return rng.choice(["", "^"]) + body + rng.choice(["", "$"])


@pytest.mark.skipif(not shutil.which("node"), reason="node is not installed")
def test_validation_matches_what_javascript_does_and_the_grammar_no_less():
    rng = random.Random(0)
    patterns = [draw(rng) for _ in range(300)]
    given = json.dumps([patterns, TEXTS])
    done = subprocess.run(["node", "-e", ORACLE], input=given, capture_output=True, text=True, check=True)
    cases = [case for case in zip(patterns, json.loads(done.stdout), strict=True) if any(case[1] or ())]
    assert len(cases) > 100
    for source, expected in cases:
        pattern, matcher = Pattern(source), compile_spec(format_spec({"type": "string", "pattern": source}))
        assert [pattern.matches(text) for text in TEXTS] == expected, source
        for text, matches in zip(TEXTS, expected, strict=True):
            tokens = list(json.dumps(text).encode())
            is_allowed = matcher.validate_tokens(tokens) == len(tokens)
            assert is_allowed == matches or (is_allowed and not pattern.is_exact), (source, text)
