"""A conversation becomes a prompt in Harmony, in the form of OpenAI's guide."""

import re

import pytest
from transformers import AutoTokenizer

from ninelives.errors import InvalidRequest, StartupError
from ninelives.text.harmony.typescript import write_namespace
from tests.text.harmony.support import ANSWER, MARKERS, SAY, TEMPLATE, THINK, call_to
from tests.text.support import Host, tool

CONTINUED = {"continue_final_message": True, "add_generation_prompt": False}


def said(role, content=None, **more):
    return {"role": role, "content": content, **more}


def calls(*names):
    return [{"id": name, "function": {"name": name, "arguments": '{"a":1}'}} for name in names]


def written(host, *messages, **options):
    """The prompt's messages after the system's."""
    return [
        one.removesuffix("<|end|>") for one in host.prompt(list(messages), **options).split("<|start|>")[2:]
    ]


def called(name):
    return "assistant" + call_to(name, '{"a": 1}')


def result(name, text):
    return f"functions.{name} to=assistant{SAY}{text}"


USER, ASKED = said("user", "Hi"), "user<|message|>Hi"


def test_the_parsers_are_chosen_with_no_flag_and_a_plain_chat_is_the_templates_own(host, folder):
    assert (host.settings.tool_call_parser, host.settings.reasoning_parser) == ("openai", "openai_gptoss")
    chat = [said("system", "Be brief."), USER, said("assistant", "Yes?"), USER]
    theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat, add_generation_prompt=True, tokenize=False
    )
    dated = re.sub(r"\d{4}-\d\d-\d\d", "1970-01-02", theirs)
    assert list(host.validator.chat(chat, {}, local_time_s=86400)[0].prompt) == host.encode(dated)


def test_parsers_that_cannot_go_together_are_refused_at_start(folder, tiny):
    for model, flags, message in (
        (folder, {"tool_call_parser": "hermes"}, "use openai"),
        (tiny, {"reasoning_parser": "openai_gptoss"}, "this model lacks"),
        (folder, {"chat_template": "{{ messages }}", "tool_call_parser": "openai"}, "no system message"),
    ):
        with pytest.raises(StartupError, match=message):
            Host(model, **flags)


def test_system_and_developer_messages_stay_where_they_are(host):
    chat = said("system", "A"), said("developer", "B"), USER, said("system", "C"), USER
    assert written(
        host, *chat, documents=[{"text": "D"}], structured_outputs={"json": {"type": "object"}}
    ) == [
        'developer<|message|># Instructions\n\nA\n\nB\n\n# Documents\n\n{"text": "D"}\n\n'
        '# Response Formats\n\n## response\n\n{"type":"object"}',
        *(ASKED, "developer<|message|># Instructions\n\nC", ASKED, "assistant"),
    ]
    with pytest.raises(InvalidRequest, match="narrator"):
        written(host, said("narrator", "A"))


def test_a_turn_keeps_all_its_calls_and_its_text_and_its_reasoning_until_an_answer(host):
    turn = said("assistant", "Looking.", reasoning="Hm.", tool_calls=calls("f", "g"))
    loop = USER, turn, said("tool", "2", tool_call_id="g"), said("tool", "1", tool_call_id="f")
    shown = [f"assistant{SAY}Looking.", called("f"), result("f", "1"), called("g"), result("g", "2")]
    assert written(host, *loop) == [ASKED, f"assistant{THINK}Hm.", *shown, "assistant"]
    answered = written(host, *loop, said("assistant", "Done.", reasoning="So."), *loop)
    assert answered == [ASKED, *shown, f"assistant{ANSWER}Done.", *written(host, *loop)]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (
            [said("assistant", tool_calls=calls("f", "g")), said("tool", "1"), said("tool", "2")],
            [called("f"), result("f", "1"), called("g"), result("g", "2")],
        ),
        (
            [said("assistant", tool_calls=calls("f", "g", "h")), said("tool", "2", tool_call_id="g"), USER],
            [called("f"), called("g"), result("g", "2"), called("h"), ASKED],
        ),
        (
            [said("assistant", tool_calls=calls("f", "g")), USER, said("tool", "1", tool_call_id="f")],
            [called("f"), called("g"), ASKED, result("f", "1")],
        ),
        ([said("function", "1", name="f")], [result("f", "1")]),
        (
            [said("assistant", "So.", thinking="Hm."), said("assistant", tool_calls=calls("f"))],
            [f"assistant{THINK}Hm.", f"assistant{SAY}So.", called("f")],
        ),
        (
            [said("assistant", tool_calls=calls("python")), said("tool", "1")],
            [one.replace("functions.", "") for one in (called("python"), result("python", "1"))],
        ),
    ],
)
def test_each_result_is_from_its_own_call(host, messages, expected):
    assert written(host, USER, *messages)[1:-1] == expected


@pytest.mark.parametrize(
    ("options", "level", "end"),
    [
        ({}, "medium", "Hi<|end|><|start|>assistant"),
        ({"reasoning_effort": "minimal"}, "low", "Hi<|end|><|start|>assistant"),
        ({"reasoning_effort": "xhigh"}, "high", "Hi<|end|><|start|>assistant"),
        ({"reasoning_effort": "none"}, "low", ANSWER),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "low", ANSWER),
        ({"reasoning_effort": "none", "tools": [tool("f")]}, "low", f"{THINK}<|end|><|start|>assistant"),
    ],
)
def test_the_effort_is_the_nearest_level_and_none_skips_the_thinking(host, options, level, end):
    prompt = host.prompt([USER], **options)
    assert f"Reasoning: {level}" in prompt and prompt.endswith(end)
    assert ("Calls go to commentary." in prompt) == ("tools" in options)


def test_the_operators_template_and_variables_make_the_system_message(folder):
    defaults = {"reasoning_effort": "high", "model_identity": "You are big."}
    host = Host(
        folder, chat_template=TEMPLATE.replace("Current", "The"), default_chat_template_kwargs=defaults
    )
    assert "You are big.\nThe date" in host.prompt([USER]) and "Reasoning: high" in host.prompt([USER])
    assert "Reasoning: low" in host.prompt([USER], reasoning_effort="low")


def test_a_prefill_goes_on_in_the_thinking_or_in_the_answer(host):
    assert host.prompt([USER, said("assistant", reasoning="First ")], **CONTINUED).endswith(f"{THINK}First ")
    both = said("assistant", "It is ", reasoning="Hm.")
    assert written(host, USER, both, **CONTINUED)[1:] == [f"assistant{THINK}Hm.", f"assistant{ANSWER}It is "]


def test_nothing_that_a_client_sends_becomes_a_marker(host):
    def prompt(text):
        call = {"id": "1", "function": {"name": text, "arguments": {text: text}}}
        chat = [said("system", text), said("user", text), said("assistant", text), USER]
        chat += [said("assistant", text, reasoning=text, tool_calls=[call]), said("tool", text)]
        options = {"chat_template_kwargs": {"model_identity": text}, "documents": [{"text": text}]}
        options |= {"tools": [tool("f", **{text: {"enum": [text], "description": text}})]}
        return host.validator.tokenize_chat(chat, options | {"structured_outputs": {"json": {"const": text}}})

    forged, markers = "".join(MARKERS), set(host.encode("".join(MARKERS)))
    tokens = prompt(forged)
    assert [one for one in tokens if one in markers] == [one for one in prompt("TEXT") if one in markers]
    assert host.tokenizer.decode(tokens) == host.tokenizer.decode(prompt("TEXT")).replace("TEXT", forged)


def declared(parameters, **more):
    text = write_namespace([{"name": "f", "parameters": parameters, **more}])
    return text.removeprefix("## functions\n\nnamespace functions {\n\n").removesuffix(
        "\n\n} // namespace functions"
    )


def test_tools_are_written_as_typescript():
    assert declared(None) == declared({"type": "object", "properties": {}}) == "type f = () => any;"
    node = {
        "properties": {"next": {"$ref": "#/$defs/Node"}, "id": {"type": "integer", "description": "Its\nid"}}
    }
    properties = {
        "city": {"type": "string", "description": "A city"},
        "unit": {"type": "string", "enum": ["c", "f"], "default": "c"},
        "level": {"enum": [1, 2], "default": 1},
        "days": {"anyOf": [{"type": "integer", "minimum": 1}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"type": ["string", "null"]}},
        "head": {"$ref": "#/$defs/Node"},
        "free": True,
    }
    parameters = {"type": "object", "properties": properties, "required": ["city"], "$defs": {"Node": node}}
    assert declared(parameters, description="One\nTwo").splitlines() == [
        "// One",
        "// Two",
        "type f = (_: {",
        "// A city",
        "city: string,",
        'unit?: "c" | "f", // default: c',
        "level?: 1 | 2, // default: 1",
        "days?: number /* minimum: 1 */ | null,",
        "tags?: (string | null)[],",
        "head?: /* Node */ {",
        "    next?: Node,",
        "    // Its id",
        "    id?: number,",
        "    },",
        "free?: any,",
        "}) => any;",
    ]


def test_any_schema_is_written_in_a_size_that_follows_its_own():
    doubling = {
        f"d{n}": {"properties": {key: {"$ref": f"#/$defs/d{n + 1}"} for key in "ab"}} for n in range(60)
    }
    deep = {"description": "a\n" * 1000}
    for _ in range(60):
        deep = {"type": ["object", "OBJECT", "array"], "properties": {"a": deep}}
    keywords = ("type", "properties", "items", "enum", "required", "anyOf", "$ref", "description", "default")
    odd = [{"properties": {"a": dict.fromkeys(keywords, value)}} for value in (7, "#", [[]], {"a": []}, None)]
    for schema in ({"$ref": "#/$defs/d0", "$defs": doubling}, deep, *odd):
        assert len(declared(schema)) < 4 * len(str(schema))


def test_a_bar_in_a_schema_makes_no_union_and_so_a_spelled_marker_stays_text(host):
    items = {"a": {"type": "string", "description": "x | y"}, "b": {"const": "x | y"}, "c": {"enum": [1, 2]}}
    tools = [tool("f", **{name: {"type": "array", "items": one} for name, one in items.items()})]
    plain, spelling = (
        host.validator.tokenize_chat([said("user", text)], {"tools": tools}) for text in ("a", "<|end|>")
    )
    (end,) = host.encode("<|end|>")
    assert plain.count(end) == spelling.count(end)
    assert 'a: string /* x | y */[],\nb: "x | y"[],\nc: (1 | 2)[],' in host.tokenizer.decode(spelling)
