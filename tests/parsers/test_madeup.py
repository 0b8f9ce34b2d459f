"""A new parser is one module: a server takes it with no other file changed."""

import json
import os
import shutil
from pathlib import Path

import pytest

import ninelives
from tests.http.stage import TEMPLATE, Stage
from tests.parsers import madeup

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
ASKED = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "tools": TOOLS}


def write_calls(calls):
    return "".join(f"«call»{name}={json.dumps(arguments, ensure_ascii=False)}" for name, arguments in calls)


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    """The server runs from links to the package, beside which `parsers/` has one more module."""
    source, package = Path(ninelives.__file__).parent, tmp_path_factory.mktemp("path") / "ninelives"
    shutil.copytree(source / "parsers", package / "parsers")
    shutil.copy(madeup.__file__, package / "parsers")
    for entry in source.iterdir():
        if entry.name not in ("parsers", "__pycache__"):
            (package / entry.name).symlink_to(entry)
    path = os.pathsep.join([str(package.parent), str(Path(__file__).parents[2])])
    template = TEMPLATE.replace("<think>\\n", "«muse»").replace("</think>", "«speak»")
    stage = Stage(tmp_path_factory.mktemp("model"), ("«muse»", "«speak»"), template, special=("«call»",))
    stage.say("")
    flags = ("--tool-call-parser", "madeup", "--reasoning-parser", "madeup")
    with stage.serve(*flags, env=os.environ | {"PYTHONPATH": path, "PYTHONSAFEPATH": "1"}):
        yield stage


def streamed(stage, **options):
    with stage.openai.chat.completions.create(**ASKED, **options, stream=True) as stream:
        deltas = [chunk.choices[0].delta for chunk in stream]
    calls = {}
    for piece in (piece for delta in deltas for piece in delta.tool_calls or ()):
        calls.setdefault(piece.index, [piece.function.name, ""])[1] += piece.function.arguments
    reasoning = "".join(getattr(delta, "reasoning", "") for delta in deltas)
    text = "".join(delta.content or "" for delta in deltas)
    return reasoning, text, [(name, json.loads(arguments)) for name, arguments in calls.values()]


def test_reasoning_text_and_calls_are_streamed_apart(stage):
    calls = [("weather", {"city": "Oslo"}), ("weather", {"city": "«call»"})]
    stage.say(f"Two cities.«speak»Looking. {write_calls(calls)}")
    assert streamed(stage) == ("Two cities.", "Looking.", calls)


def test_a_call_ends_the_thinking(stage):
    stage.say(f"Hm{write_calls([('weather', {})])}")
    assert streamed(stage) == ("Hm", "", [("weather", {})])


def test_a_forced_call_passes_the_sandbox_and_ends_the_answer(stage):
    """The script ignores masks, so test_properties.py checks what the grammar allows."""
    calls = [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]
    stage.say(f"Hm«speak»--{write_calls(calls)}")
    assert streamed(stage, tool_choice="required") == ("Hm", "", calls)
    named = {"type": "function", "function": {"name": "weather"}}
    assert streamed(stage, tool_choice=named) == ("Hm", "", calls[:1])


def test_the_markers_of_other_parsers_are_text(stage):
    other = '</think><tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>'
    stage.say(f"{other}«speak»{other}")
    assert streamed(stage) == (other, other, [])
