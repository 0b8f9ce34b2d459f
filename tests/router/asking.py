"""Each API through its official SDK, with retries off. An answer is what the SDK itself has put together."""

from contextlib import asynccontextmanager

import anthropic
import openai

from tests.engine.test_structured import NAMED, ROWS, TOOLS, WORDS

HELLO = [{"role": "user", "content": "Hello"}]
PARAMETERS = TOOLS[0]["function"]["parameters"]
LONG = {"min_tokens": 60, "thinking_token_budget": 9}


class Sdks:
    """Each method takes a seed, and whether to stream."""

    def __init__(self, first, second):
        self.openai, self.anthropic = first, second

    def of_each_api(self):
        return [self.chat, self.completion, self.response, self.message]

    def of_each_kind(self):
        return [*self.of_each_api(), self.chat_tool, self.chat_grammar, self.response_tool, self.message_tool]

    async def chat(self, seed, stream, **fields):
        fields = fields or {"n": 2, "max_tokens": 60, "logprobs": True, "top_logprobs": 2, "extra_body": LONG}
        create = self.openai.chat.completions.create
        if stream:
            state, heads = openai.lib.streaming.chat.ChatCompletionStreamState(), set()
            options = {"stream": True, "stream_options": {"include_usage": True}}
            async for chunk in await create(model="m", messages=HELLO, seed=seed, **options, **fields):
                state.handle_chunk(chunk)
                heads.add((chunk.id, chunk.created))
            assert len(heads) == 1
            reply = state.current_completion_snapshot
        else:
            reply = await create(model="m", messages=HELLO, seed=seed, **fields)
        return reply.usage.completion_tokens, [
            (
                choice.message.role,
                getattr(choice.message, "reasoning", None) or "",
                choice.message.content or "",
                [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()],
                choice.logprobs and [entry.model_dump() for entry in choice.logprobs.content],
                choice.finish_reason,
            )
            for choice in reply.choices
        ]

    async def chat_tool(self, seed, stream):
        budget = {"thinking_token_budget": 9}
        return await self.chat(seed, stream, tools=TOOLS, tool_choice=NAMED, extra_body=budget)

    async def chat_grammar(self, seed, stream):
        asked = {"regex": WORDS} if seed % 2 else {"json": ROWS}
        return await self.chat(
            seed, stream, extra_body={"structured_outputs": asked, "thinking_token_budget": 5}
        )

    async def completion(self, seed, stream):
        fields = {"prompt": "the cat", "max_tokens": 70, "echo": True, "logprobs": 1, "stop": ["zq", "e t"]}
        reply = await self.openai.completions.create(
            model="m", seed=seed, stream=stream, extra_body={"min_tokens": 60}, **fields
        )
        chunks = [chunk async for chunk in reply] if stream else [reply]
        assert len({(chunk.id, chunk.created) for chunk in chunks}) == 1
        choices = [chunk.choices[0] for chunk in chunks]
        scores = [
            list(zip(one.logprobs.token_logprobs, one.logprobs.text_offset, strict=True)) for one in choices
        ]
        endings = [one.finish_reason for one in choices if one.finish_reason]
        return "".join(one.text for one in choices), [score for some in scores for score in some], endings

    async def response(self, seed, stream, **fields):
        extra = {"seed": seed} | ({"thinking_token_budget": 9} if fields else LONG)
        fields = {"model": "m", "input": "Hello", "extra_body": extra} | (fields or {"max_output_tokens": 60})
        reply = await self.openai.responses.create(stream=stream, **fields)
        if stream:
            reply = checked_response([event async for event in reply])
        texts = [
            item.arguments if item.type == "function_call" else item.content[0].text for item in reply.output
        ]
        return reply.status, reply.usage.output_tokens, texts

    async def response_tool(self, seed, stream):
        tool = {"type": "function", "name": "save"}
        return await self.response(seed, stream, tools=[tool | {"parameters": PARAMETERS}], tool_choice=tool)

    async def message(self, seed, stream, **fields):
        extra = {"seed": seed} | ({"thinking_token_budget": 9} if fields else LONG)
        fields = {"model": "m", "messages": HELLO, "extra_body": extra, "max_tokens": 60} | fields
        if stream:
            async with self.anthropic.messages.stream(**fields) as events:
                kinds = [event.type async for event in events]
                reply = await events.get_final_message()
            assert kinds.count("message_start") == kinds.count("message_stop") == 1
            assert (
                kinds.count("content_block_start") == kinds.count("content_block_stop") == len(reply.content)
            )
        else:
            reply = await self.anthropic.messages.create(**fields)
        blocks = [block.model_dump(include={"type", "text", "thinking", "input"}) for block in reply.content]
        return reply.stop_reason, reply.usage.output_tokens, blocks

    async def message_tool(self, seed, stream):
        tools, choice = [{"name": "save", "input_schema": PARAMETERS}], {"type": "tool", "name": "save"}
        return await self.message(seed, stream, tools=tools, tool_choice=choice, max_tokens=400)


def checked_response(events):
    """The final response of a stream, whose events must be numbered without a gap and add up to it."""
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (
        len({(one.response.id, one.response.created_at) for one in events if hasattr(one, "response")}) == 1
    )
    final = events[-1].response
    added = [event.item for event in events if event.type == "response.output_item.added"]
    assert [(item.id, getattr(item, "call_id", None)) for item in added] == [
        (item.id, getattr(item, "call_id", None)) for item in final.output
    ]
    for item in final.output:
        text = "".join(one.delta for one in events if one.type.endswith(".delta") and one.item_id == item.id)
        assert text == (item.arguments if item.type == "function_call" else item.content[0].text)
    return final


@asynccontextmanager
async def open_sdks(url, key="none"):
    common = {"api_key": key, "max_retries": 0, "timeout": 120}
    async with (
        openai.AsyncOpenAI(base_url=url + "/v1", **common) as first,
        anthropic.AsyncAnthropic(base_url=url, **common) as second,
    ):
        yield Sdks(first, second)
