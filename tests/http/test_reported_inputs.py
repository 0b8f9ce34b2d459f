"""Requests drawn from public bug reports. Each file says in words what is right, and a check here holds it.

The files lie beside the published templates, and are not part of the repository.
"""

import json
import shutil
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import NamedTuple

import jsonschema
import pytest
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

from tests.http.clients import connect, post
from tests.http.stage import FLAGS, Stage
from tests.support.published import QWEN_FILES
from tests.support.servers import run_server
from tests.support.tiny import write_weights

FILES = sorted((QWEN_FILES.parent / "inputs").glob("*.json"))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Seen(NamedTuple):
    """A reply, whatever its protocol."""

    reasoning: str
    text: str
    calls: list  # each one's name and arguments
    ending: str
    turn: str  # the prompt's last, if the worker is scripted
    prompt: str
    case: dict


def read_reply(reply):
    if "choices" in reply:
        said, ending = reply["choices"][0]["message"], reply["choices"][0]["finish_reason"]
        calls = [(one["function"]["name"], one["function"]["arguments"]) for one in said["tool_calls"]]
        return said["reasoning"] or "", said["content"] or "", calls, ending
    if "output" in reply:
        parts = [(item["type"], part["text"]) for item in reply["output"] for part in item.get("content", ())]
        reasoning, text = (
            "".join(text for own, text in parts if own == kind) for kind in ("reasoning", "message")
        )
        called = [item for item in reply["output"] if item["type"] == "function_call"]
        calls = [(f"{one.get('namespace')}.{one['name']}", one["arguments"]) for one in called]
        return reasoning, text, calls, reply["status"]
    reasoning, text = (
        "".join(one.get(kind, "") for one in reply["content"]) for kind in ("thinking", "text")
    )
    return reasoning, text, [], reply["stop_reason"]


def calls(name, /, *shown, **arguments):
    def check(seen):
        assert [(called, json.loads(text)) for called, text in seen.calls] == [(name, arguments)]
        assert seen.text.strip() == ""
        assert all(text in seen.prompt for text in shown)

    return check


def says(reasoning, text, *shown, turn=None):
    def check(seen):
        assert (seen.reasoning.strip(), seen.text.strip(), seen.calls) == (reasoning, text, [])
        assert seen.ending in ("stop", "completed", "end_turn")
        assert all(text in seen.prompt for text in shown)
        assert turn is None or seen.turn == turn

    return check


def says_all_as_it_was_written(seen):
    says(*map(str.strip, seen.case["model_says"].split("</think>")))(seen)


def validates(seen):
    assert seen.ending == "stop"
    answer, schema = json.loads(seen.text), seen.case["body"]["response_format"]["json_schema"]["schema"]
    jsonschema.validate(answer, schema)
    assert answer.keys() <= schema["properties"].keys()


def calls_an_offered_tool(seen):
    offered = {tool["function"]["name"] for tool in seen.case["body"]["tools"]}
    assert seen.calls and {name for name, _ in seen.calls} <= offered
    assert seen.ending == "length" or isinstance(json.loads(seen.calls[0][1]), dict)


def names_the_capital(seen):
    assert "Paris" in seen.text


OPEN_THINKING = says("them.", "4", turn="<think>\nFirst I add")
XML = "<job>\n  <parameter>retries</parameter>\n  <limit>4</limit>\n</job>"
CHECKS = {
    "additional_tools": calls("files.f", '"files__f"', a="x"),
    "closing_tag_in_value": calls("f", path="pom.xml", text=XML),
    "continue_thinking": OPEN_THINKING,
    "enum_none": calls("f", border="none"),
    "image_in_tool_result": says("Let me see.", "Fine.", "<tool_response>\n[The tool's image is left out"),
    "item_reference": says("Let me see.", "Fine.", "<think>\nLet me see.\n</think>\n\n<tool_call>"),
    "marker_in_thinking": says_all_as_it_was_written,
    "prefill_open_think": OPEN_THINKING,
    "python_literal": calls("f", paths=["a.txt", "b.txt"]),
    "quoted_call_runs": says_all_as_it_was_written,
    "raw_newline_in_nested": calls("f", edits=[{"old": "a = 1", "new": "a = 1\nb = 2"}]),
    "responses_prefill": says("", "B).", turn="<think>\n\n</think>\n\nI pick ("),
    "safetensors_names": names_the_capital,
    "stop_in_thinking": says_all_as_it_was_written,
    "stream_options_plain": says_all_as_it_was_written,
    "think_close_leaks": calls("f", a="x"),
    "thinking_part": says("Let me see.", "Fine.", "assistant\nHello.<|im_end|>"),
    "tool_search": calls("mcp__sea.get_tide", '"tool_search"', "<function=tool_search>", days=2),
    **dict.fromkeys(("js_regex_in_tool", "lookahead_in_tool", "required_null"), calls_an_offered_tool),
    **dict.fromkeys(
        (
            "lookahead_in_format", "one_of", "pattern_properties_dead_end", "property_names",
            "undeclared_keys", "unique_items", "unknown_format",
        ),
        validates,
    ),
}  # fmt: skip


def without_an_index(folder):
    source = Path(snapshot_download(SMOL))
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    write_weights(folder, load_file(source / "model.safetensors"), 2)
    (folder / "model.safetensors.index.json").unlink()
    return folder


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """Gives the server of a case, and its stage if it is scripted. One server runs at a time."""
    folder, stack = tmp_path_factory.mktemp("inputs"), ExitStack()

    @cache
    def start(model, *flags):
        start.cache_clear()
        stack.close()
        if not model.startswith("scripted"):
            model = model if model == SMOL else without_an_index(folder / "copy")
            return stack.enter_context(run_server(model, *flags)), None
        assert flags == tuple(FLAGS[: len(flags)])
        stage = Stage(tmp_path_factory.mktemp("stage"))
        stage.say("")
        stack.enter_context(stage.serve("--chat-template", QWEN_FILES / "qwen3_5_think.chat_template.jinja"))
        return stage.server, stage

    with stack:
        yield start


def cases():
    read = {path.stem: json.loads(path.read_text()) for path in FILES}
    for name, case in sorted(read.items(), key=lambda pair: (pair[1]["model"], pair[1]["flags"])):
        yield pytest.param(name, case, id=name, marks=() if "model_says" in case else pytest.mark.slow)


async def send(server, stage, request):
    if stage:
        stage.say(request["model_says"])
    async with connect(server) as client:
        reply = await post(client, request["route"], request["body"])
    assert reply.status == 200, reply.text
    return reply.json()


@pytest.mark.parametrize(("name", "case"), list(cases()))
async def test_a_reported_input_gives_what_is_expected(serve, name, case):
    server, stage = serve(case["model"], *case["flags"])
    if "setup" in case:
        earlier = await send(server, stage, case["setup"])
        (reference,) = (item for item in case["body"]["input"] if item.get("type") == "item_reference")
        reference["id"] = earlier["output"][0]["id"]
    reply = await send(server, stage, case)
    prompt = stage.prompt() if stage else ""
    CHECKS[name](Seen(*read_reply(reply), prompt.rpartition("<|im_start|>assistant\n")[2], prompt, case))
