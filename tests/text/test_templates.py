"""Whatever a template ignores still reaches the model, and the parsers follow from the template."""

import json
from functools import cache
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from ninelives import InvalidRequest
from ninelives.text.history import read_messages
from ninelives.text.media_marks import MediaMark
from ninelives.text.rendering import TemplateContext
from tests.parsers.support import parse_with
from tests.support.tiny import write_tiny
from tests.text.support import TEMPLATE, Host, real_template, tool
from tests.text.test_history import call, in_order

TOOLS = [tool("read", path={"type": "string", "description": "D1"})]
ASKED = {"role": "user", "content": "U1"}
CALLS = [call("a", '{"path": "P1"}'), call("b", {"path": "P2"})]
LOOP = [
    {"role": "system", "content": "S1"},
    ASKED,
    {"role": "assistant", "content": "A1", "reasoning": "R1", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "a", "content": "T1"},
    {"role": "tool", "tool_call_id": "b", "content": "T2"},
]
CONTINUED = {"continue_final_message": True, "add_generation_prompt": False}


def template(turn, start=""):
    opening = "{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    return f"{start}{{% for m in messages %}}{turn}{{% endfor %}}{opening}"


TURN = "<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>"
TEMPLATES = {
    "own": TEMPLATE,
    "only content": template(TURN),
    "an empty think block": template(
        TURN.replace(":", ":{% if m.role == 'assistant' %}<think>\n\n</think>\n{% endif %}")
    ),
    "two roles in turn": template(
        "{% if m.role != ('user', 'assistant')[loop.index0 % 2] %}{{ raise_exception('no') }}{% endif %}"
        + TURN
    ),
    "no results": template("{% if m.role in ('system', 'user', 'assistant') %}" + TURN + "{% endif %}"),
    "one call and no text": template(
        "{% if m.tool_calls %}[{{ m.tool_calls[0].function.arguments }}]{% else %}" + TURN + "{% endif %}"
    ),
    "splitting": template(
        "{% if m.reasoning_content is string %}({{ m.reasoning_content }}){{ m.content }}"
        "{% else %}{{ m.content.split('</think>')[-1] }}{% endif %}"
    ),
    "refuses tools": template(TURN, "{% if tools %}{{ raise_exception('no') }}{% endif %}"),
    "three efforts": template(
        TURN,
        "{% set effort = reasoning_effort | default('unset') %}({{ effort }})"
        "{% if effort not in ('unset', 'low', 'medium', 'xhigh') %}{{ raise_exception('no') }}{% endif %}",
    ),
}
PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ part.text or ('<|image_pad|>' if m.role in ROLES else '') }}{% endfor %}{% endif %}"
)
for _name, _roles in {"pictures": "('user', 'tool')", "only a user's pictures": "('user',)"}.items():
    TEMPLATES[_name] = template(TURN.replace("{{ m.content }}", PARTS.replace("ROLES", _roles)))
PUBLISHED = ("qwen3", "qwen3_5_think", "qwen3_5_nothink", "SmolLM3")


@cache
def source_of(name):
    if name != "SmolLM3":
        return TEMPLATES.get(name) or real_template(name)
    return Path(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja")).read_text()


@pytest.fixture(scope="module")
def host_with(thinker):
    return cache(lambda name, **flags: Host(thinker, chat_template=source_of(name), **flags))


@pytest.mark.parametrize("name", [*TEMPLATES, *PUBLISHED])
@pytest.mark.parametrize("thinks", [True, False])
def test_each_part_of_a_tool_loop_is_shown_once(host_with, name, thinks):
    options = {"documents": [{"text": "F1"}], "chat_template_kwargs": {"enable_thinking": thinks}}
    prompt = host_with(name).prompt(LOOP, tools=TOOLS, **options)
    labels = "U1 R1 A1 P1 P2 T1 T2"
    assert in_order(prompt, f"S1 {labels}") and in_order(prompt, "D1 U1") and in_order(prompt, "F1 U1")
    assert {prompt.count(label) for label in f"S1 D1 F1 {labels}".split()} == {1}
    assert prompt[prompt.index("U1") : prompt.index("A1")].count("<think>") <= 1


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder"])
def test_the_parser_reads_the_calls_that_were_written_for_the_template(host_with, parser):
    turn = host_with("only content", tool_call_parser=parser).prompt(LOOP).split("assistant:")[1]
    _, calls = parse_with(parser, turn.partition("<|im_end|>")[0])
    assert [(name, json.loads(text)) for name, text in calls] == [("read", {"path": f"P{i}"}) for i in (1, 2)]
    assert ("<function=read>" in turn) == (parser == "qwen3_coder")


def test_a_call_that_the_template_can_show_is_left_to_it(host_with):
    called = {"role": "assistant", "tool_calls": CALLS[:1]}
    assert "[{'path': 'P1'}]" in host_with("one call and no text").prompt([ASKED, called])


@pytest.mark.parametrize("name", ["only content", "two roles in turn", "an empty think block", "SmolLM3"])
def test_a_longer_loop_repeats_the_prompt_of_the_shorter(host_with, name):
    host = host_with(name)
    assert host.prompt([*LOOP, *LOOP[2:]], tools=TOOLS).startswith(host.prompt(LOOP, tools=TOOLS))


def test_a_role_that_the_template_would_drop_is_refused(host_with):
    narrated = [ASKED, {"role": "narrator", "content": "N1"}]
    assert "N1" in host_with("only content").prompt(narrated)
    with pytest.raises(InvalidRequest, match="role 'narrator'"):
        host_with("no results").prompt(narrated)


@pytest.mark.parametrize(
    "said",
    [
        {"content": [{"type": "thinking", "thinking": "R1"}, {"type": "text", "text": "A1"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "R1"}]}, "A1"]},
        {"content": [{"type": "reasoning", "text": "R1"}, {"type": "redacted_thinking", "data": "x"}, "A1"]},
        {"reasoning": "R1", "refusal": "A1"},
        {"reasoning": "R1", "function_call": {"name": "A1", "arguments": "{}"}},
    ],
)
def test_other_spellings_of_an_assistants_turn_are_read(host_with, said):
    prompt = host_with("own").prompt([ASKED, {"role": "assistant", **said}])
    assert "A1" in prompt.partition("<think>\nR1\n</think>")[2]


@pytest.mark.parametrize("name", ["pictures", "only a user's pictures", "qwen3_5_think"])
def test_a_tools_picture_stays_in_its_result_unless_the_template_drops_it(host_with, name):
    result = LOOP[3] | {"content": ["T1", MediaMark("image", 0), "T3"]}
    render = host_with(name).tokenizer.chat_template.render
    prompt = render(read_messages([*LOOP[:3], result, LOOP[4]]), TemplateContext(tools=TOOLS))
    is_moved = name == "only a user's pictures"
    assert prompt.count("<|image_pad|>") == 1
    assert in_order(prompt, "R1 T1 T3 T2 <|image_pad|>" if is_moved else "R1 T1 <|image_pad|> T3 T2")


@pytest.mark.parametrize(
    ("kind", "medium"), [("image_url", "image"), ("input_audio", "audio"), ("file", "file")]
)
def test_media_become_a_note_in_a_result_and_are_refused_from_the_user(host_with, kind, medium):
    content = [{"type": kind}, {"type": "text", "text": "T1"}]
    prompt = host_with("own").prompt([*LOOP[:3], {"role": "tool", "content": content}])
    assert f"[The tool's {medium} is left out, because this model cannot read it.]\nT1" in prompt
    with pytest.raises(InvalidRequest, match=kind):
        host_with("own").prompt([{"role": "user", "content": content}])


@pytest.mark.parametrize("name", ["own", "an empty think block", *PUBLISHED])
@pytest.mark.parametrize("thinks", [True, False])
@pytest.mark.parametrize("said", [{"reasoning": "First I"}, {"content": "<think>\nFirst I"}])
async def test_a_prefill_goes_on_inside_its_thinking(host_with, name, thinks, said):
    host, options = host_with(name), CONTINUED | {"chat_template_kwargs": {"enable_thinking": thinks}}
    (valid,) = host.validator.chat([ASKED, {"role": "assistant", **said}], options)
    assert host.tokenizer.decode(valid.prompt).rpartition("assistant")[2][1:] == "<think>\nFirst I"
    result = await host.read(valid, host.encode(" add.</think>4<|im_end|>"))
    assert (result.reasoning, result.text) == (" add.", "4")


@pytest.mark.parametrize("name", ["own", "an empty think block", *PUBLISHED])
@pytest.mark.parametrize(
    "said",
    [{"content": "It is"}, {"reasoning": "R1", "content": "It is"}, {"content": "<think>R1</think>It is"}],
)
async def test_a_prefill_goes_on_after_its_thinking(host_with, name, said):
    host = host_with(name)
    (valid,) = host.validator.chat([ASKED, {"role": "assistant", **said}], CONTINUED)
    turn = host.tokenizer.decode(valid.prompt).rpartition("assistant")[2]
    assert turn.endswith("It is") and turn.count("<think>") == turn.count("</think>") <= 1
    assert ("R1" in turn) == ("R1" in str(said))
    result = await host.read(valid, host.encode(" 4<|im_end|>"))
    assert (result.reasoning, result.text) == ("", " 4")


@pytest.mark.parametrize("name", ["own", *PUBLISHED])
@pytest.mark.parametrize(
    ("said", "is_thinking"),
    [
        ({"content": "def f():\n    "}, False),
        ({"content": "It is ", "reasoning": "R1"}, False),
        ({"content": "The tag `<think>` is"}, False),
        ({"content": "The tag <think> is"}, False),
        ({"content": "The tag `</think>` is"}, False),
        ({"reasoning": "The tag `</think>` is"}, True),
    ],
)
async def test_a_prefill_keeps_its_whitespace_and_the_markers_that_it_quotes(
    host_with, name, said, is_thinking
):
    host = host_with(name)
    (valid,) = host.validator.chat([ASKED, {"role": "assistant", **said}], CONTINUED)
    assert host.tokenizer.decode(valid.prompt).endswith(said.get("content") or said["reasoning"])
    result = await host.read(valid, host.encode("4<|im_end|>"))
    assert (result.reasoning, result.text) == (("4", "") if is_thinking else ("", "4"))


async def test_a_prefill_may_leave_a_code_fence_open(host_with):
    host, written = (
        host_with("own"),
        '<tool_call>\n{"name": "read", "arguments": {"path": "%s"}}\n</tool_call>',
    )
    begun = {"role": "assistant", "content": "So:\n```xml\n"}
    (valid,) = host.validator.chat([ASKED, begun], CONTINUED | {"tools": TOOLS})
    result = await host.read(valid, host.encode(f"{written % 'a'}\n```\n{written % 'b'}<|im_end|>"))
    assert result.text == f"{written % 'a'}\n```"
    assert [one.arguments for one in result.tool_calls] == ['{"path": "b"}']


@pytest.mark.parametrize("name", ["splitting", *PUBLISHED])
@pytest.mark.parametrize("said", ["Write `</think>` last.", "Write </think> last.", "```\n</think>\n```"])
def test_an_earlier_answer_that_quotes_the_closer_is_shown_whole(host_with, name, said):
    assert said in host_with(name).prompt([ASKED, {"role": "assistant", "content": said}, ASKED])


@pytest.mark.parametrize("said", ["<think>R1</think>A1", "R1\n</think>\n\nA1"])
def test_thinking_that_a_client_left_in_an_answer_is_left_to_the_template(host_with, said):
    prompt = host_with("splitting").prompt([ASKED, {"role": "assistant", "content": said}, ASKED])
    assert "A1" in prompt and "R1" not in prompt


def test_a_prefill_with_calls_is_refused_and_not_cut_before_them(host_with):
    with pytest.raises(InvalidRequest, match="with tool calls"):
        host_with("own").prompt(LOOP[:3], **CONTINUED)


@pytest.mark.parametrize(
    ("asked", "given"),
    [("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh"), ("none", "unset")],
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes(host_with, asked, given):
    assert host_with("three efforts").prompt([ASKED], reasoning_effort=asked).startswith(f"({given})")


@pytest.mark.parametrize(
    ("name", "flags", "chosen"),
    [
        ("own", {}, ("qwen3_coder", "qwen3", True)),
        ("only content", {}, ("hermes", None, True)),
        ("qwen3", {}, ("hermes", "qwen3", True)),
        ("qwen3_5_nothink", {}, ("qwen3_coder", "qwen3", True)),
        ("SmolLM3", {}, ("hermes", "qwen3", True)),
        ("own", {"tool_call_parser": "hermes", "reasoning_parser": "auto"}, ("hermes", "qwen3", True)),
        ("own", {"tool_call_parser": "none", "reasoning_parser": "none"}, (None, None, False)),
        ("own", {"enable_auto_tool_choice": False}, ("qwen3_coder", "qwen3", False)),
    ],
)
def test_the_template_chooses_the_parsers_unless_a_flag_does(host_with, name, flags, chosen):
    settings = host_with(name, **flags).settings
    assert (settings.tool_call_parser, settings.reasoning_parser, settings.enable_auto_tool_choice) == chosen


async def test_with_no_flag_thinking_and_calls_are_set_apart(host_with):
    host = host_with("own")
    said = (
        "Hm</think><tool_call>\n<function=read>\n<parameter=path>\na\n</parameter>\n</function>\n</tool_call>"
    )
    result = await host.read(host.valid(tools=TOOLS), host.encode(f"{said}<|im_end|>"))
    assert (result.reasoning, result.text, result.tool_calls[0].arguments) == ("Hm", "", '{"path": "a"}')


def test_the_template_of_a_processor_comes_before_that_of_its_tokenizer(tmp_path):
    folder = write_tiny(tmp_path)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template(TURN, "P1")}))
    assert Host(folder).prompt([ASKED]).startswith("P1")
