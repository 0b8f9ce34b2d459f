"""What coding agents send, through templates that are strict about it."""

from pathlib import Path

import pytest
from transformers import AutoTokenizer

from ninelives import InvalidRequest
from ninelives.text.history import MAX_PARSED_MARKS, read_messages
from ninelives.text.prefixes import common_prefix_length
from tests.text.support import TEMPLATE, Host, real_template, tool, write_thinker

TOOLS = [tool("read", path={"type": "string"})]


def call(label, arguments):
    return {"id": label, "type": "function", "function": {"name": "read", "arguments": arguments}}


SESSION = [
    {"role": "system", "content": "S1"},
    {"role": "developer", "content": [{"type": "input_text", "text": "S2"}]},
    {"role": "user", "content": [{"type": "text", "text": "U1"}, {"type": "text", "text": "U2"}]},
    {"role": "system", "content": "S3"},
    {
        "role": "assistant",
        "content": None,
        "reasoning": "R1",
        "tool_calls": [call("a", '{"path": "P1"}'), call("b", '{"path": "P2'), call("c", None)],
    },
    {"role": "tool", "tool_call_id": "c", "content": "T3"},
    {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "T1"}]},
    {"role": "tool", "tool_call_id": "b", "content": "T2"},
    {"role": "developer", "content": "S4"},
    {
        "role": "assistant",
        "content": "",
        "reasoning_content": "R2",
        "tool_calls": [call("d", {"path": "P3"})],
    },
    {"role": "tool", "tool_call_id": "d", "content": "T4"},
    {"role": "assistant", "content": "A1", "tool_calls": None},
    {"role": "system", "content": "S5"},
    {"role": "user", "content": "U3"},
]


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_thinker(tmp_path_factory.mktemp("hybrid"), "qwen3_5", max_position_embeddings=4096)


@pytest.fixture(scope="module", params=["own", "qwen3", "qwen3_5_think", "qwen3_5_nothink"])
def source(request):
    return TEMPLATE if request.param == "own" else real_template(request.param)


@pytest.fixture(scope="module")
def host(hybrid, source):
    return Host(hybrid, chat_template=source)


def in_order(text, labels):
    places = [text.index(label) for label in labels.split()]
    return places == sorted(places)


def test_nothing_is_lost_and_results_follow_the_order_of_their_calls(host):
    assert in_order(host.prompt(SESSION[:11], tools=TOOLS), "S1 S2 U1 U2 S3 R1 P1 P2 T1 T2 T3 S4 R2 P3 T4")
    assert in_order(host.prompt(SESSION, tools=TOOLS), "T4 A1 S5 U3")


def test_every_start_and_every_end_of_a_session_is_accepted(host):
    for cut in range(1, len(SESSION)):
        assert "S1" in host.prompt(SESSION[:cut])
        assert "U3" in host.prompt(SESSION[cut:])


def test_a_late_system_message_leaves_the_prefix_as_it_was(host):
    for before, after in ((4, 9), (9, 11), (8, 9), (3, 4)):
        earlier = host.prompt(SESSION[:before], tools=TOOLS, add_generation_prompt=False)
        kept = common_prefix_length(earlier, host.prompt(SESSION[:after], tools=TOOLS))
        assert len(earlier) - kept <= len("\n</tool_response><|im_end|>\n")


def test_the_hints_mark_where_the_next_turn_and_the_next_conversation_diverge(host):
    def valid(messages):
        return host.validator.chat(messages, {"tools": TOOLS, "tool_choice": "none"})[0]

    for cut in (4, 9, 11):
        now = valid(SESSION[:cut])
        assert now.hints.anchor == common_prefix_length(now.prompt, valid(SESSION).prompt)
        other = valid([*SESSION[:2], {"role": "user", "content": "Other"}])
        assert now.hints.preamble == common_prefix_length(now.prompt, other.prompt)
        assert '"read"' in host.tokenizer.decode(now.prompt[: now.hints.preamble])


def test_a_clean_conversation_comes_out_as_in_transformers(hybrid, host, source):
    messages = [
        {"role": "system", "content": "Be <brief> é"},
        {"role": "user", "content": "Go"},
        SESSION[9],
        SESSION[10],
    ]
    text = source if source == TEMPLATE else Path(source).read_text()
    expected = AutoTokenizer.from_pretrained(hybrid).apply_chat_template(
        messages, tools=TOOLS, chat_template=text, tokenize=False, add_generation_prompt=True
    )
    assert host.prompt(messages, tools=TOOLS) == expected


def test_the_prompt_says_whether_the_model_is_thinking(hybrid, source):
    host = Host(hybrid, chat_template=source, reasoning_parser="qwen3")
    assert host.valid(reasoning_effort="none").splitter_config is None
    assert (
        host.valid(reasoning_effort="low", chat_template_kwargs={"enable_thinking": False}).splitter_config
        is None
    )
    assert host.valid(reasoning_effort="high").splitter_config.thinking.is_open == (
        "qwen3.chat" not in source
    )


def test_half_of_a_surrogate_pair_in_a_call_does_not_end_the_conversation(host):
    called = {"role": "assistant", "tool_calls": [call("a", r'{"path": "P1 \ud83d"}')]}
    assert in_order(host.prompt([SESSION[2], called, SESSION[6]], tools=TOOLS), "U1 P1 ud83d T1")


def test_arguments_too_deep_for_a_template_to_indent_stay_text():
    shallow, deep = (f'{{"path": {"[" * depth}0{"]" * depth}}}' for depth in (60, 70))
    called = {"role": "assistant", "tool_calls": [call("a", shallow), call("b", deep)]}
    first, second = (one["function"]["arguments"] for one in read_messages([called])[-1]["tool_calls"])
    assert list(first) == ["path"] and second == {"arguments": deep}


def test_arguments_cannot_smuggle_millions_of_objects_past_the_limits_of_a_body():
    called = {"role": "assistant", "tool_calls": [call("a", f'{{"path": [{"[]," * 1022}0]}}')]}
    most = MAX_PARSED_MARKS // 2046
    assert len(read_messages([called] * most)[-1]["tool_calls"][0]["function"]["arguments"]["path"]) == 1023
    with pytest.raises(InvalidRequest, match=f"{MAX_PARSED_MARKS} brackets and commas"):
        read_messages([called] * (most + 1))
