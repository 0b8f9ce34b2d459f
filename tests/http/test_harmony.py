"""gpt-oss's format on all three protocols, through the official packages and a scripted worker."""

import json

import pytest
from msgspec.structs import replace
from openai.lib.streaming.chat import ChatCompletionStreamState
from tokenizers import Tokenizer

from ninelives import InvalidRequest
from tests.http import scripted
from tests.http.stage import WEATHER, Stage, clients
from tests.support.engines import open_engine
from tests.support.servers import run_server
from tests.text.harmony.support import ANSWER, NEXT, SAY, THINK, call_to, write_harmony

USER = {"role": "user", "content": "Rain?"}
CALLING = f"{THINK}Hm.{NEXT}{SAY}Looking.{NEXT}" + call_to("weather", '{"city": "Oslo"}')
ANSWERING = f"{THINK}So.{NEXT}{ANSWER}Yes é🙂<|return|>"
# The second prompt of the loop repeats the first output token for token.
LOOP = f"Rain?<|end|><|start|>assistant{CALLING}<|start|>functions.weather to=assistant{SAY}wet{NEXT}"
both_ways = pytest.mark.parametrize("is_streamed", [False, True], ids=["plain", "streamed"])


class HarmonyStage(Stage):
    def __init__(self, folder):
        self.folder = write_harmony(folder)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def check_loop(self, effort):
        prompt = self.prompt()
        assert prompt.endswith(LOOP)
        assert f"Reasoning: {effort}" in prompt and "# Instructions\n\nBe brief." in prompt
        assert "type weather = (_: {\ncity: string,\ndays?: number,\n}) => any;" in prompt


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    stage = HarmonyStage(tmp_path_factory.mktemp("harmony"))
    stage.say("")
    with (
        run_server(stage.folder, "--served-model-name", "m", command=[scripted.MODULE]) as server,
        clients(server) as (stage.openai, stage.anthropic),
    ):
        yield stage


@both_ways
def test_a_tool_loop_over_chat(stage, is_streamed):
    def ask(messages):
        tools = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
        body = {"model": "m", "messages": messages, "tools": tools, "reasoning_effort": "high"}
        if not is_streamed:
            return stage.openai.chat.completions.create(**body)
        state = ChatCompletionStreamState()
        for chunk in stage.openai.chat.completions.create(
            **body, stream=True, stream_options={"include_usage": True}
        ):
            state.handle_chunk(chunk)
        return state.get_final_completion()

    stage.say(CALLING, ANSWERING)
    history = [{"role": "developer", "content": "Be brief."}, USER]
    reply = ask(history)
    (choice,) = reply.choices
    message, (call,) = choice.message, choice.message.tool_calls
    assert (message.reasoning, message.content, choice.finish_reason) == ("Hm.", "Looking.", "tool_calls")
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(stage.encode(f"{THINK}Hm.<|end|>"))
    (choice,) = ask(
        [*history, message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "wet"}]
    ).choices
    assert (choice.message.reasoning, choice.message.content, choice.finish_reason) == (
        "So.",
        "Yes é🙂",
        "stop",
    )
    stage.check_loop("high")


def respond(stage, is_streamed, **body):
    if not is_streamed:
        return stage.openai.responses.create(model="m", **body)
    with stage.openai.responses.stream(model="m", **body) as stream:
        return stream.get_final_response()


@both_ways
def test_a_tool_loop_over_responses(stage, is_streamed):
    tools = [{"type": "function", "name": "weather", "parameters": WEATHER}]
    body = {"instructions": "Be brief.", "tools": tools, "reasoning": {"effort": "low"}}
    stage.say(CALLING, ANSWERING)
    first = respond(stage, is_streamed, input=[USER], **body)
    thought, said, call = first.output
    assert (thought.content[0].text, said.content[0].text, call.name) == ("Hm.", "Looking.", "weather")
    assert (call.arguments, call.status) == ('{"city": "Oslo"}', "completed")
    assert first.usage.output_tokens_details.reasoning_tokens == len(stage.encode(f"{THINK}Hm.<|end|>"))
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "wet"}
    second = respond(stage, is_streamed, input=[output], previous_response_id=first.id, **body)
    assert (second.output_text, second.status) == ("Yes é🙂", "completed")
    stage.check_loop("low")


@both_ways
def test_thinking_after_a_preamble_is_an_item_of_its_own_and_has_no_logprobs(stage, is_streamed):
    stage.say(f"{SAY}One.{NEXT}{ANSWERING}")
    reply = respond(stage, is_streamed, input="Rain?", include=["message.output_text.logprobs"])
    assert [item.type for item in reply.output] == ["message", "reasoning", "message"]
    scored = [bytes(b for one in item.content[0].logprobs for b in one.bytes) for item in reply.output[::2]]
    assert scored == [b"One.", "Yes é🙂".encode()]


def converse(stage, is_streamed, **body):
    body = {"model": "m", "max_tokens": 500} | body
    if not is_streamed:
        return stage.anthropic.messages.create(**body)
    with stage.anthropic.messages.stream(**body) as stream:
        return stream.get_final_message()


@both_ways
def test_a_tool_loop_over_messages(stage, is_streamed):
    body = {"system": "Be brief.", "tools": [{"name": "weather", "input_schema": WEATHER}]}
    body |= {"output_config": {"effort": "max"}, "thinking": {"type": "adaptive"}}
    stage.say(CALLING, ANSWERING)
    first = converse(stage, is_streamed, messages=[USER], **body)
    thought, said, call = first.content
    assert (thought.thinking, said.text, first.stop_reason) == ("Hm.", "Looking.", "tool_use")
    assert (call.name, call.input) == ("weather", {"city": "Oslo"})
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "wet"}]}
    turn = {"role": "assistant", "content": [block.to_dict() for block in first.content]}
    second = converse(stage, is_streamed, messages=[USER, turn, result], **body)
    assert (second.content[-1].text, second.stop_reason) == ("Yes é🙂", "end_turn")
    stage.check_loop("high")


@both_ways
def test_a_prefill_and_no_thinking_and_a_stop_sequence_over_messages(stage, is_streamed):
    stage.say(" wet. STOP<|return|>")
    messages = [USER, {"role": "assistant", "content": "It is"}]
    reply = converse(stage, is_streamed, messages=messages, stop_sequences=[" STOP"])
    assert ([block.text for block in reply.content], reply.stop_reason) == ([" wet."], "stop_sequence")
    assert stage.prompt().endswith(f"{ANSWER}It is")
    reply = converse(stage, is_streamed, messages=[USER], thinking={"type": "disabled"})
    assert [block.type for block in reply.content] == ["text"] and stage.prompt().endswith(ANSWER)


async def test_a_record_gives_the_same_prompt_and_deltas_on_another_day(tmp_path):
    """The worker is real here, and a grammar makes its random weights write Harmony."""
    options = {"structured_outputs": {"regex": "[a-z]{12}"}, "thinking_token_budget": 5, "seed": 3}

    async def run(record=None):
        recorded = []
        async with engine.stream_chat([USER], **options).resume(record) as stream:
            stream.on_record, stream.max_delta_tokens = recorded.append, 1
            deltas = [delta async for delta in stream]
            return deltas, engine.detokenize(stream.prompt_token_ids[0]), stream.record, recorded

    async with open_engine(write_harmony(tmp_path)) as engine:
        _, today, record, _ = await run()
        assert record.local_time_s and "1970" not in today
        deltas, prompt, record, recorded = await run(replace(record, local_time_s=0))
        assert "Current date: 1970-01-01" in prompt
        assert len("".join(delta.text for delta in deltas)) == 12
        for count in (2, len(recorded) // 2, len(recorded) - 3):
            assert (await run(replace(record, deltas=tuple(recorded[:count]))))[:2] == (deltas, prompt)
        with pytest.raises(InvalidRequest, match="its time"):
            await run(replace(record, local_time_s=2**62))
