"""The official `openai` and `anthropic` packages against a real server process and a real model."""

import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from transformers import AutoTokenizer

from tests.gpu.worker.driving import oracle_logprobs
from tests.support.engines import SMOL
from tests.support.servers import run_server

# The package marks its completions resource as deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
STORY = "Once upon a time there was a small café in 東京"
RESULT = "The capital is Paris."
GREEDY = {"extra_body": {"temperature": 0}}


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Oslo", "Rome"]
    is_large: bool


@pytest.fixture(scope="module")
def server():
    flags = ["--served-model-name", "smol", "alias", "--api-key", "secret", "spare", "--dtype", "float32"]
    with run_server(SMOL, *flags, "--max-model-len", "1k", "--enable-prompt-tokens-details") as server:
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=server.url + "/v1", api_key="secret", max_retries=0) as client:
        yield client


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.url, api_key="secret", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def length_with_result(tokenizer):
    """The model is too small to use a tool's result, but the second prompt must have room for one."""
    history = [*QUESTION, {"role": "assistant", "content": ""}, {"role": "tool", "content": RESULT}]
    return len(tokenizer.apply_chat_template(history, add_generation_prompt=True, return_dict=False))


def test_a_chat_reads_the_same_plain_and_streamed(client, tokenizer):
    ask = {"model": "alias", "messages": QUESTION, "temperature": 0, "max_completion_tokens": 8}
    plain = client.chat.completions.create(max_tokens=1, **ask)
    *chunks, last = client.chat.completions.create(stream=True, stream_options={"include_usage": True}, **ask)
    (choice,) = plain.choices
    assert "Paris" in choice.message.content
    assert (plain.model, plain.object, choice.message.role) == ("smol", "chat.completion", "assistant")
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content for delta in deltas) == choice.message.content
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, choice.finish_reason]
    assert len({(chunk.id, chunk.created, chunk.model) for chunk in (*chunks, last)}) == 1
    length = len(tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False))
    assert last.choices == []
    for usage in (plain.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (length, 8, length + 8)
    assert last.usage.prompt_tokens_details.cached_tokens == (length - 1) // 16 * 16


def test_the_sdk_stream_folds_several_choices_and_their_logprobs_into_the_plain_reply(client):
    ask = {"model": "smol", "messages": QUESTION, "n": 3, "seed": 5, "temperature": 1.5, "max_tokens": 6}
    ask |= {"logprobs": True, "top_logprobs": 2}
    plain = client.chat.completions.create(**ask)
    with client.chat.completions.stream(**ask) as stream:
        folded = stream.until_done().current_completion_snapshot
    assert len({choice.message.content for choice in plain.choices}) > 1
    for ours, theirs in zip(plain.choices, folded.choices, strict=True):
        assert (ours.index, ours.message.content) == (theirs.index, theirs.message.content)
        assert ours.logprobs.content == theirs.logprobs.content
        spelled = b"".join(bytes(entry.bytes) for entry in ours.logprobs.content).decode(errors="replace")
        assert spelled.removesuffix("<|im_end|>") == ours.message.content
        assert {len(entry.top_logprobs) for entry in ours.logprobs.content} == {2}


def test_an_echoed_prompt_is_scored_as_transformers_scores_it(client, tokenizer):
    ids = tokenizer.encode(STORY)
    prompts = [ids, ids[:1], ids[:5]]
    ask = {"model": "smol", "prompt": prompts, "echo": True, "logprobs": 1, "temperature": 0}
    scored = client.completions.create(max_tokens=0, **ask)
    continued = client.completions.create(max_tokens=1, **ask)
    (rows,) = oracle_logprobs(SMOL, [ids])
    for prompt, only, more in zip(prompts, scored.choices, continued.choices, strict=True):
        expected = [float(rows[i, token]) for i, token in enumerate(prompt[1:])]
        assert only.text == tokenizer.decode(prompt)
        assert only.logprobs.token_logprobs[0] is only.logprobs.top_logprobs[0] is None
        assert only.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)
        *before, last = more.logprobs.token_logprobs
        assert before == only.logprobs.token_logprobs
        assert last == max(more.logprobs.top_logprobs[-1].values())
    assert (scored.usage.prompt_tokens, scored.usage.completion_tokens) == (len(ids) + 6, 0)


def test_a_completion_reads_the_same_plain_and_streamed(client, tokenizer):
    ask = {
        "model": "smol",
        "prompt": [STORY, "東京: one, two,"],
        "n": 2,
        "seed": 3,
        "echo": True,
        "logprobs": 2,
    }
    ask["extra_body"] = {"return_token_ids": True, "ignore_eos": True, "skip_special_tokens": False}
    plain = client.completions.create(**ask)
    parts = [chunk.choices[0] for chunk in client.completions.create(stream=True, **ask)]
    assert [choice.index for choice in plain.choices] == [0, 1, 2, 3]
    for choice in plain.choices:
        own, prompt = [part for part in parts if part.index == choice.index], ask["prompt"][choice.index // 2]
        assert choice.prompt_token_ids == own[0].prompt_token_ids == tokenizer.encode(prompt)
        assert (len(choice.token_ids), choice.finish_reason) == (16, "length")
        assert choice.text == prompt + tokenizer.decode(choice.token_ids)
        assert "".join(part.text for part in own) == choice.text
        assert [token for part in own for token in part.token_ids] == choice.token_ids
        for name, values in choice.logprobs:
            assert [value for part in own for value in getattr(part.logprobs, name)] == values
        for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
            assert "�" in token or choice.text.startswith(token, offset)


def test_a_prefilled_answer_is_continued_echoed_and_scored(client):
    start = {"role": "assistant", "content": [{"type": "text", "text": "The capital of France is"}]}
    extra = {"continue_final_message": True, "add_generation_prompt": False, "echo": True}
    reply = client.chat.completions.create(
        model="smol",
        messages=[*QUESTION, start],
        temperature=0,
        stop=".",
        extra_body=extra | {"prompt_logprobs": 0, "return_token_ids": True},
    )
    (choice,) = reply.choices
    assert (choice.message.content, choice.stop_reason) == ("The capital of France is Paris", ".")
    assert reply.prompt_logprobs[0] is None
    assert [int(key) for entry in reply.prompt_logprobs[1:] for key in entry] == reply.prompt_token_ids[1:]


def test_each_api_parses_a_typed_answer_and_all_give_the_same(client, claude):
    ask = {"model": "smol", **GREEDY}
    parsed = (
        client.chat.completions.parse(messages=QUESTION, response_format=Capital, **ask).choices[0].message
    )
    assert parsed.parsed.city == "Paris"
    with client.chat.completions.stream(messages=QUESTION, response_format=Capital, **ask) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed.parsed
    assert client.responses.parse(input=QUESTION, text_format=Capital, **ask).output_parsed == parsed.parsed
    with client.responses.stream(input=QUESTION, text_format=Capital, **ask) as stream:
        assert stream.get_final_response().output_parsed == parsed.parsed
    with claude.messages.stream(messages=QUESTION, output_format=Capital, max_tokens=99, **ask) as stream:
        assert stream.get_final_message().parsed_output == parsed.parsed


def test_each_old_and_new_way_to_ask_for_a_format_is_obeyed(client):
    def answer(**fields):
        ask = {"model": "smol", "messages": QUESTION, "temperature": 0, "max_tokens": 40}
        return client.chat.completions.create(extra_body=fields, **ask).choices[0].message.content

    assert answer(guided_choice=["red", "blue"]) in ("red", "blue")
    assert answer(guided_regex="[0-9]{3}").isdigit()
    assert answer(guided_grammar='root ::= "x" "y"') == answer(structured_outputs={"regex": "xy"}) == "xy"
    assert answer(guided_json=json.dumps({"enum": [12]})) == "12"
    assert answer(response_format={"type": "json_object"}).startswith("{")


def test_a_forced_tool_loop_runs_on_chat(client, length_with_result):
    ask = {"model": "smol", "tools": [openai.pydantic_function_tool(Capital)], "max_tokens": 60, **GREEDY}
    with client.chat.completions.stream(
        messages=QUESTION, tool_choice="required", parallel_tool_calls=False, **ask
    ) as stream:
        (first,) = stream.get_final_completion().choices
    (asked,) = first.message.tool_calls
    assert (first.finish_reason, type(asked.function.parsed_arguments)) == ("tool_calls", Capital)
    result = {"role": "tool", "tool_call_id": asked.id, "content": RESULT}
    history = [*QUESTION, first.message, result]
    ask |= {"max_tokens": 4, "stream_options": {"include_usage": True}, "tools": []}
    with client.chat.completions.stream(messages=history, **ask) as stream:
        second = stream.until_done().current_completion_snapshot
    assert second.choices[0].message.content and not second.choices[0].message.tool_calls
    assert second.usage.prompt_tokens >= length_with_result


def test_a_forced_tool_loop_runs_on_responses(client, length_with_result):
    ask = {
        "model": "smol",
        "tools": [openai.pydantic_function_tool(Capital)],
        "max_output_tokens": 60,
        **GREEDY,
    }
    with client.responses.stream(
        input=QUESTION, tool_choice={"type": "function", "name": "Capital"}, **ask
    ) as stream:
        first = stream.get_final_response()
    (asked,) = first.output
    assert type(asked.parsed_arguments) is Capital
    result = {"type": "function_call_output", "call_id": asked.call_id, "output": RESULT}
    ask["max_output_tokens"] = 4
    with client.responses.stream(
        input=[result], previous_response_id=first.id, tool_choice="none", **ask
    ) as stream:
        second = list(stream)[-1].response  # the helper gives none for an answer that was cut
    assert second.output_text and second.usage.input_tokens >= length_with_result


def test_a_forced_tool_loop_runs_on_messages(claude, length_with_result):
    tool = {"name": "capital", "input_schema": Capital.model_json_schema() | {"additionalProperties": False}}
    ask = {"model": "smol", "tools": [tool], "max_tokens": 60, **GREEDY}
    with claude.messages.stream(
        messages=QUESTION, tool_choice={"type": "tool", "name": "capital"}, **ask
    ) as stream:
        first = stream.get_final_message()
    (asked,) = first.content
    assert (first.stop_reason, asked.name) == ("tool_use", "capital")
    Capital.model_validate(asked.input)
    result = {"type": "tool_result", "tool_use_id": asked.id, "content": RESULT}
    history = [
        *QUESTION,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    ask["max_tokens"] = 4
    with claude.messages.stream(messages=history, tool_choice={"type": "none"}, **ask) as stream:
        second = stream.get_final_message()
    assert second.content[0].text
    assert second.usage.input_tokens + second.usage.cache_read_input_tokens >= length_with_result


def test_tokens_are_counted_and_spelled_as_transformers_does(server, client, tokenizer):
    def ask(path, **body):
        return client.post(server.url + path, body=body, cast_to=object)

    ids = tokenizer.encode(STORY)
    assert ask("/tokenize", prompt=STORY, return_token_strs=True) == {
        "count": len(ids),
        "max_model_len": 1000,
        "tokens": ids,
        "token_strs": tokenizer.convert_ids_to_tokens(ids),
    }
    assert ask("/detokenize", model="alias", tokens=ids) == {"prompt": STORY}
    assert ask("/tokenize", prompt="")["tokens"] == []
    for opens in (True, False):
        expected = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=opens, return_dict=False)
        assert ask("/tokenize", messages=QUESTION, add_generation_prompt=opens)["tokens"] == expected


def test_models_are_listed_under_every_served_name(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [
        ("smol", 1000),
        ("alias", 1000),
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_errors_arrive_as_the_clients_own_exceptions(client, stream):
    ask = {"model": "smol", "messages": QUESTION, "stream": stream}
    for changes, kind, param in (
        ({"model": "other"}, openai.NotFoundError, "model"),
        ({"temperature": -1}, openai.BadRequestError, "temperature"),
        ({"max_completion_tokens": -1}, openai.BadRequestError, "max_completion_tokens"),
        ({"logprobs": True, "top_logprobs": 21}, openai.BadRequestError, "top_logprobs"),
        ({"response_format": {"type": "yaml"}}, openai.BadRequestError, "response_format"),
        ({"messages": [{"role": "user", "content": "word " * 1000}]}, openai.BadRequestError, "input_tokens"),
    ):
        with pytest.raises(kind) as refusal:
            client.chat.completions.create(**ask | changes)
        assert refusal.value.param == param


def test_the_key_guards_everything_but_the_health_probes(server, client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="secre").completions.create(model="smol", prompt="Hi")
    assert client.with_options(api_key="spare").models.list().data
    assert server.get("/v1/models", {"x-api-key": "secret"})[0] == 200
    assert server.get("/v1/models", {"Authorization": "Bearer \xff"})[0] == 401
    assert [server.get(path)[0] for path in ("/v1/models", "/engine", "/unknown")] == [401] * 3
    assert [server.get(path)[0] for path in ("/health", "/ready", "/metrics")] == [200] * 3
    assert "secret" not in server.log()
