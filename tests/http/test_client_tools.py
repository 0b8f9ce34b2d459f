"""Tools that the client runs, tool search, item references and prefills, through the official packages."""

import json

import anthropic
import openai
import pytest

from benchmarks import tool_loop
from ninelives import InvalidRequest
from ninelives.actors.memory import Account, MemoryBudget
from ninelives.http.responses import references
from ninelives.http.responses.request import Item
from tests.http import test_messages as messages
from tests.http.clients import HELLO
from tests.http.stage import call
from tests.http.test_responses import ASK, TOOLS, streamed, without_ids

SEARCH = {"type": "tool_search", "execution": "client"}
SEA = {"type": "namespace", "name": "sea", "description": "The tides.", "tools": TOOLS}
NOTE = "[The tool's image is left out, because this model cannot read it.]"


@pytest.mark.parametrize(
    ("tool", "arguments", "field", "result", "shown"),
    [
        (
            {"type": "local_shell"},
            {"command": '["ls"]'},
            {"action": {"type": "exec", "command": ["ls"], "env": {}}},
            {"type": "local_shell_call_output", "output": "a.py"},
            ["[local_shell command=['ls']]", "a.py"],
        ),
        (
            {"type": "shell", "environment": {"type": "local"}},
            {"commands": '["ls"]', "timeout_ms": 5},
            {"action": {"commands": ["ls"], "timeout_ms": 5}},
            {
                "type": "shell_call_output",
                "output": [{"stdout": "a.py", "stderr": "no", "outcome": {"type": "exit", "exit_code": 2}}],
            },
            ["[shell commands=['ls'] timeout_ms=5]", "a.py\nstderr: no\nExit code: 2"],
        ),
        (
            {"type": "apply_patch"},
            {"type": "create_file", "path": "a", "diff": "+1"},
            {"operation": {"type": "create_file", "path": "a", "diff": "+1"}},
            {"type": "apply_patch_call_output", "status": "failed"},
            ["[apply_patch type=create_file path=a diff=+1]", "Status: failed"],
        ),
        (
            SEARCH,
            {"query": "tide"},
            {"arguments": {"query": "tide"}, "execution": "client"},
            {"type": "tool_search_output", "execution": "client", "tools": [SEA]},
            ["[tool_search query=tide]", "These tools can now be called: sea__weather."],
        ),
    ],
    ids=["local_shell", "shell", "apply_patch", "tool_search"],
)
def test_a_tool_that_openai_defines_is_called_in_its_own_items(stage, tool, arguments, field, result, shown):
    name = tool["type"]
    stage.say(f"</think>{call(name, **arguments)}")
    first, _ = streamed(stage, tools=[tool])
    assert f'[tool {{"name": "{name}", "description"' in stage.prompt()
    (item,) = first.output
    own = item.model_dump(exclude={"id", "call_id"}, exclude_none=True)
    assert own == {"type": f"{name}_call", "status": "completed"} | field
    assert without_ids(stage.openai.responses.create(**ASK, tools=[tool])) == without_ids(first)

    stage.say("</think>Done.")
    result = result | {"id" if name == "local_shell" else "call_id": item.call_id}
    for history in ({"input": [result], "previous_response_id": first.id}, {"input": [*HELLO, item, result]}):
        streamed(stage, tools=[tool], **history)
        assert stage.turns()[1:3] == [f"assistant:{shown[0]}", f"tool:{shown[1]}"]


def test_such_a_call_is_not_given_to_run_if_its_arguments_do_not_fit(stage):
    stage.say(f"</think>{call('shell', commands='7')}")
    (item,) = streamed(stage, tools=[{"type": "shell"}])[0].output
    assert (item.type, item.status, item.arguments) == ("function_call", "incomplete", '{"commands": 7}')


def test_the_tools_in_items_can_be_called_and_hosted_ones_stay_out(stage):
    hosted = [{"type": "shell", "environment": {"type": "container_auto"}}, {"type": "tool_search"}]
    found = {"type": "tool_search_output", "execution": "server", "tools": [SEA]}
    added = {"type": "additional_tools", "role": "developer", "tools": [*TOOLS, SEA]}
    stage.say(f"</think>{call('sea__weather', days=2)}")
    (item,) = streamed(stage, tools=hosted, input=[added, *HELLO, found])[0].output
    assert (item.namespace, item.name, item.arguments) == ("sea", "weather", '{"days": 2}')
    prompt = stage.prompt()
    assert (prompt.count("[tool "), prompt.count("The tides."), stage.turns()[:-1]) == (2, 1, ["user:Hello"])


def test_a_custom_tools_grammar_reaches_the_sandbox_and_is_shown_once(stage):
    def ask(definition):
        grammar = {"type": "grammar", "syntax": "lark", "definition": definition}
        return stage.openai.responses.create(
            **ASK, tools=[{"type": "custom", "name": "f", "format": grammar}]
        )

    stage.say(f"</think>\n\n{call('f', input='yes')}")
    assert ask("start: /yes|never/").output[0].input == "yes"
    assert stage.prompt().count("never") == 1
    with pytest.raises(openai.BadRequestError, match="does not define answer"):
        ask("start: answer")


def test_a_reference_stands_for_an_item_of_a_stored_response(stage):
    stage.say(f"Forecast.</think>Looking.{call('weather', city='Oslo')}")
    stored, unstored = (stage.openai.responses.create(**ASK, tools=TOOLS, store=one) for one in (True, False))
    thought, text, asked = ({"type": "item_reference", "id": item.id} for item in stored.output)
    result = {"type": "function_call_output", "output": [{"type": "input_image", "image_url": "x"}]}
    stage.openai.responses.create(model="m", input=[*HELLO, thought, {"id": text["id"]}, asked, result])
    assert stage.turns()[1:3] == ["assistant:(Forecast.)Looking.[weather city=Oslo]", f"tool:{NOTE}"]
    for item_id in (unstored.output[0].id, "x", thought["id"] + "9", thought["id"].replace("rs", "msg")):
        with pytest.raises(openai.NotFoundError, match=f"the item `{item_id}`"):
            stage.openai.responses.create(model="m", input=[{"type": "item_reference", "id": item_id}])


async def test_references_cannot_multiply_a_long_item_without_limit():
    item = {"id": f"msg_{'0' * 32}_0", "role": "assistant", "content": "x" * (1 << 20)}

    class Stored:
        async def output(self, charge):
            return [json.dumps(item).encode()]

    async def stored(response_id):
        return Stored()

    reference = Item(type="item_reference", id=item["id"])
    charge = Account(MemoryBudget(1 << 30), "").charge()
    (resolved,) = await references.with_references([reference], stored, charge)
    assert resolved.content == item["content"]
    assert charge.size_bytes > 1 << 20
    with pytest.raises(InvalidRequest, match=str(references.MAX_REFERENCED_BYTES)):
        await references.with_references([reference] * 10_000, stored, charge)


@pytest.mark.parametrize(("said", "ending"), [("Hm,", "<think>\nHm,"), ("Hm, so.</think>It", "(Hm, so.)It")])
def test_a_cut_response_is_continued_from_its_own_items(stage, said, ending):
    stage.say("Hm, so.</think>It is.")
    cut = stage.openai.responses.create(**ASK, max_output_tokens=len(stage.encode(said)))
    stage.openai.responses.create(model="m", input=[*HELLO, *cut.output])
    assert stage.turns() == ["user:Hello", f"assistant:{ending}"]


@pytest.mark.parametrize(
    ("cut", "rest"), [("Hm,", " so.</think>It is."), ("Hm, so.</think>It", " is.")], ids=["thinking", "text"]
)
def test_a_cut_item_and_its_continuation_are_one_text_in_a_later_turn(stage, cut, rest):
    stage.say("Hm, so.</think>It is.", rest)
    create = stage.openai.responses.create
    first = create(**ASK, max_output_tokens=len(stage.encode(cut)))
    second = create(model="m", input=[], previous_response_id=first.id)
    asked = {"model": "m", "input": "And?", "previous_response_id": second.id}
    count = stage.openai.responses.input_tokens.count(**asked).input_tokens
    assert create(**asked).usage.input_tokens == count
    assert stage.turns()[:3] == ["user:Hello", "assistant:(Hm, so.)It is.", "user:And?"]


def test_reasoning_items_in_a_row_belong_to_one_turn(stage):
    stage.say("</think>Yes")
    thoughts = [{"type": "reasoning", "summary": [{"type": "summary_text", "text": one}]} for one in "AB"]
    said = {"role": "assistant", "content": "Hi"}
    stage.openai.responses.create(model="m", input=[*HELLO, *thoughts, said, *HELLO])
    assert stage.turns()[:3] == ["user:Hello", "assistant:(A\nB)Hi", "user:Hello"]


def test_a_search_results_source_and_a_documents_context_are_shown(stage):
    stage.say("</think>Yes")
    found = {"type": "search_result", "title": "T", "source": "S", "content": [{"type": "text", "text": "A"}]}
    source = {"type": "text", "media_type": "text/plain", "data": "B"}
    content = [found, {"type": "document", "context": "C", "source": source}]
    stage.anthropic.messages.create(model="m", max_tokens=9, messages=[{"role": "user", "content": content}])
    assert stage.turns()[0] == "user:T\nS\nA\nC\nB"


def test_a_tool_that_anthropic_defines_is_described_and_typed(stage):
    editor = "str_replace_based_edit_tool"
    tools = [{"type": "bash_20250124", "name": "bash"}, {"type": "text_editor_20250728", "name": editor}]
    tools += [
        {"type": "memory_20250818", "name": "memory"},
        {"type": "web_fetch_20250910", "name": "web_fetch"},
    ]
    stage.say(f"</think>{call('bash', restart='true')}{call(editor, path='7', view_range='[1, 2]')}")
    inputs = [block.input for block in messages.streamed(stage, tools=tools).content]
    assert inputs == [{"restart": True}, {"path": "7", "view_range": [1, 2]}]
    assert stage.prompt().count("[tool ") == 3


def test_a_tool_that_needs_a_screen_is_refused_by_name(stage):
    with pytest.raises(anthropic.BadRequestError, match="computer_20250124"):
        messages.streamed(stage, tools=[{"type": "computer_20250124", "name": "computer"}])
    with pytest.raises(openai.BadRequestError, match="computer_use_preview"):
        stage.openai.responses.create(**ASK, tools=[{"type": "computer_use_preview"}])


def test_omitted_thinking_comes_back_in_its_signature(stage):
    ask = {"tools": messages.TOOLS, "thinking": {"type": "adaptive", "display": "omitted"}}
    stage.say(f"Oslo, é.</think>{call('weather', city='Oslo')}")
    first = messages.streamed(stage, **ask)
    assert messages.without_ids(
        stage.anthropic.messages.create(**messages.ASK, **ask)
    ) == messages.without_ids(first)
    thought, used = first.content
    assert thought.thinking == ""
    result = {"type": "tool_result", "tool_use_id": used.id, "content": [messages.IMAGE], "is_error": True}
    history = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    messages.streamed(stage, **ask, messages=history)
    assert stage.turns()[1:3] == ["assistant:(Oslo, é.)[weather city=Oslo]", f"tool:Error: \n{NOTE}"]
    thought.signature = thought.signature[:-1]
    with pytest.raises(anthropic.BadRequestError, match="damaged signature"):
        messages.streamed(stage, **ask, messages=history)


def test_a_final_thinking_block_is_continued(stage):
    stage.say(" add.</think>4")
    begun = {"role": "assistant", "content": [{"type": "thinking", "thinking": "First I", "signature": "a"}]}
    thought, answer = messages.streamed(stage, messages=[*HELLO, begun]).content
    assert (stage.turns()[-1], thought.thinking, answer.text) == ("assistant:<think>\nFirst I", " add.", "4")


def test_stream_options_are_ignored_without_a_stream(stage):
    stage.say("</think>Hi")
    reply = stage.openai.chat.completions.create(
        model="m", messages=HELLO, stream_options={"include_usage": True}
    )
    assert reply.choices[0].message.content == "Hi"


@pytest.mark.parametrize("protocol", tool_loop.PROTOCOLS)
def test_the_tool_loop_script_passes_a_whole_loop_and_fails_the_others(stage, protocol, capsys):
    called = f"I will ask.</think>{call('get_temperature', city='Oslo')}"
    for replies, status, words in (
        ((called, "Got it.</think>It is 17."), 0, "passed"),
        ((called, called), 1, "called a tool again"),
        (("</think>I cannot.",), 1, "made no call"),
        ((called, "Got it.</think><think>17"), 1, "markup"),
        ((called.removeprefix("I will ask."), "</think>It is 17."), 1, "no thinking"),
    ):
        stage.say(*replies)
        assert tool_loop.main([stage.server.url, "--only", protocol]) == status
        assert words in capsys.readouterr().out
