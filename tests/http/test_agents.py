"""What Claude Code and Codex are reported to send, on a strict template and on Qwen's."""

import json

import pytest

from tests.http.clients import JSON, connect, post
from tests.http.stage import Stage, call
from tests.support.published import QWEN_FILES

REAL = QWEN_FILES / "qwen3_5_think.chat_template.jinja"
COMMAND = {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]}
CACHED = {"cache_control": {"type": "ephemeral"}}
PATCH = '*** Begin Patch\n*** Add File: a.py\n+print("é\\n")\n*** End Patch'


@pytest.fixture(scope="module", params=["strict", "qwen"])
def agent(request, stage, tmp_path_factory):
    if request.param == "strict":
        yield stage
        return
    if not REAL.exists():
        pytest.skip("Qwen's template is not here")
    real = Stage(tmp_path_factory.mktemp("real"))
    real.say("")
    with real.serve("--chat-template", REAL):
        yield real


async def events_of(agent, path, body, headers=JSON):
    async with connect(agent.server) as client:
        reply = await post(client, path, body, headers)
    assert reply.status == 200, reply.text
    frames = [frame.split("\n") for frame in reply.text.split("\n\n")[:-1]]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    return events


def is_in_order(text, *parts):
    places = [text.index(part) for part in parts]
    return places == sorted(places)


def claude_code(messages, request_hash):
    return {
        "model": "small",
        "max_tokens": 32_000,
        "stream": True,
        "system": [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1; cch={request_hash};"},
            {"type": "text", "text": "You write code.", **CACHED},
        ],
        "messages": messages,
        "tools": [
            {
                "name": "Bash",
                "description": "Run it.",
                "input_schema": COMMAND,
                "defer_loading": True,
                **CACHED,
            },
            {"type": "web_search_20250305", "name": "web_search", "max_uses": 8},
        ],
        "metadata": {"user_id": "someone"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }


async def test_claude_codes_requests_are_served_and_keep_their_prefix(agent):
    path, headers = "/v1/messages?beta=true", JSON | {"anthropic-beta": "unheard-of-2099", "x-api-key": "k"}
    first = [
        {"role": "user", "content": [{"type": "text", "text": "List the files.", **CACHED}]},
        {"role": "system", "content": [{"type": "text", "text": "The date has changed."}]},
    ]
    agent.say("I need ls.\n</think>\n\n" + call("Bash", command="ls"))
    events = await events_of(agent, path, claude_code(first, "1111"), headers)
    before = agent.prompt()
    assert "billing" not in before and "web_search" not in before
    assert is_in_order(before, "You write code.", "List the files.", "The date has changed.")
    thinking, used = (event["content_block"] for event in events if event["type"] == "content_block_start")
    assert (thinking["type"], used["name"], events[-2]["delta"]["stop_reason"]) == (
        "thinking",
        "Bash",
        "tool_use",
    )

    replayed = [
        {"type": "thinking", "thinking": "I need ls.", "signature": "any"},
        {"type": "redacted_thinking", "data": "opaque"},
        used | {"input": {"command": "ls"}},
    ]
    content = [{"type": "text", "text": "a.py"}, {"type": "tool_reference", "tool_name": "Bash"}]
    second = [
        *first,
        {"role": "assistant", "content": replayed},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": used["id"], "content": content}]},
        {"role": "system", "content": "Mind the tests."},
    ]
    agent.say("</think>One file.")
    events = await events_of(agent, path, claude_code(second, "2222"), headers)
    after, shared = agent.prompt(), before.rpartition("<think>")[0]
    assert after.startswith(shared) and "opaque" not in after
    assert is_in_order(after, "I need ls.", "a.py", "Mind the tests.")
    assert events[-2]["usage"]["cache_read_input_tokens"] > len(agent.encode(shared)) - 32
    assert agent.server.get("/api/hello")[0] == 404


def codex(items):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin Patch" /.+/s'}
    lookup = {"type": "function", "name": "lookup", "parameters": {"type": "object", "properties": {}}}
    return {
        "model": "m",
        "instructions": "You write code.",
        "input": items,
        "tools": [
            {"type": "function", "name": "shell", "strict": False, "parameters": COMMAND},
            {"type": "custom", "name": "apply_patch", "description": "Edit files.", "format": grammar},
            {"type": "namespace", "name": "mcp__wiki__", "description": "A wiki.", "tools": [lookup]},
            {"type": "web_search", "external_web_access": False},
        ],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"effort": "medium", "summary": "auto"},
        "text": {"verbosity": "low"},
        "store": False,
        "stream": True,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"installation": "one"},
    }


def said(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


async def test_codexs_requests_are_served_with_whole_items(agent):
    first = [said("developer", "No network."), said("user", "Add a.py."), said("developer", "Plan first.")]
    agent.say(f"Patch it.</think>{call('apply_patch', input=PATCH)}\n{call('mcp__wiki__lookup')}")
    events = await events_of(agent, "/v1/responses", codex(first))
    assert is_in_order(agent.prompt(), "You write code.", "No network.", "Add a.py.", "Plan first.")
    assert "Begin Patch" in agent.prompt() and "web_search" not in agent.prompt()
    items = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    thought, patch, lookup = items
    assert (patch["type"], patch["name"], patch["input"]) == ("custom_tool_call", "apply_patch", PATCH)
    assert (
        "".join(e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta") == PATCH
    )
    assert (lookup["namespace"], lookup["name"], lookup["arguments"]) == ("mcp__wiki__", "lookup", "{}")
    assert (events[-1]["type"], events[-1]["response"]["output"]) == ("response.completed", items)
    usage = events[-1]["response"]["usage"]
    assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"]

    def bare(item):
        return {name: value for name, value in item.items() if name not in ("id", "status")}

    second = [
        *first,
        bare(thought) | {"encrypted_content": None},
        {"type": "message", "role": "assistant", "content": []},
        bare(patch),
        bare(lookup) | {"arguments": '{"broken'},
        {"type": "web_search_call", "status": "completed"},
        {"type": "image_generation_call", "status": "completed", "result": None},
        {
            "type": "function_call_output",
            "call_id": lookup["call_id"],
            "output": [said("", "A page.")["content"][0]],
        },
        {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "Patched."},
    ]
    agent.say("</think>Added.")
    events = await events_of(agent, "/v1/responses", codex(second) | {"tools": []})
    assert events[-1]["response"]["output"][0]["content"][0]["text"] == "Added."
    assert is_in_order(agent.prompt(), "Patch it.", PATCH, "mcp__wiki__lookup", "Patched.", "A page.")
    assert agent.prompt().count("<|im_start|>assistant") == 2
