"""Drives a two-turn tool loop at a running server, through the official SDKs on each of the three APIs.

python benchmarks/tool_loop.py [URL] [--only chat] [--max-tokens 400] [--api-key KEY]

The model must call the tool once and then answer from its result, with its thinking apart from its answer.
The exit status is 1 if a protocol fails. All send the same first prompt, so the later ones hit the cache.
"""

import argparse
import json
import sys
from collections.abc import Generator
from typing import Any, NamedTuple

import anthropic
import openai

SYSTEM = "Think in one or two short sentences, then answer in one."
QUESTION = "What is the temperature in Oslo?"
NAME, DESCRIPTION = "get_temperature", "The current temperature in a city."
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
DEGREES = "17"
RESULT = f'{{"celsius": {DEGREES}}}'
MARKUP = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=")
TIMEOUT_S = 1800.0


class Turn(NamedTuple):
    thinking: str
    text: str
    calls: list[tuple[str, Any]]  # each name, and its arguments
    is_cut: bool
    tokens: int


Turns = Generator[Turn]


def chat(client: openai.OpenAI, **ask: Any) -> Turns:
    tools = [
        {"type": "function", "function": {"name": NAME, "description": DESCRIPTION, "parameters": SCHEMA}}
    ]
    history = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    while True:
        reply = client.chat.completions.create(messages=history, tools=tools, temperature=0, **ask)
        said, is_cut = reply.choices[0].message, reply.choices[0].finish_reason == "length"
        asked = [] if is_cut else said.tool_calls or []
        calls = [(one.function.name, json.loads(one.function.arguments)) for one in asked]
        thinking = getattr(said, "reasoning", None) or getattr(said, "reasoning_content", None)
        yield Turn(thinking or "", said.content or "", calls, is_cut, reply.usage.completion_tokens)
        history += [said, *({"role": "tool", "tool_call_id": one.id, "content": RESULT} for one in asked)]


def responses(client: openai.OpenAI, max_tokens: int, **ask: Any) -> Turns:
    tools = [{"type": "function", "name": NAME, "description": DESCRIPTION, "parameters": SCHEMA}]
    ask |= {"instructions": SYSTEM, "tools": tools, "max_output_tokens": max_tokens, "temperature": 0}
    history = [{"role": "user", "content": QUESTION}]
    while True:
        reply = client.responses.create(input=history, store=False, **ask)
        thinking = "".join(
            part.text for one in reply.output if one.type == "reasoning" for part in one.content
        )
        asked = [one for one in reply.output if one.type == "function_call" and one.status == "completed"]
        calls = [(one.name, json.loads(one.arguments)) for one in asked]
        yield Turn(thinking, reply.output_text, calls, reply.status != "completed", reply.usage.output_tokens)
        history += reply.output
        history += [
            {"type": "function_call_output", "call_id": one.call_id, "output": RESULT} for one in asked
        ]


def messages(client: anthropic.Anthropic, **ask: Any) -> Turns:
    ask |= {"system": SYSTEM, "tools": [{"name": NAME, "description": DESCRIPTION, "input_schema": SCHEMA}]}
    history = [{"role": "user", "content": QUESTION}]
    while True:
        with client.messages.stream(messages=history, extra_body={"temperature": 0}, **ask) as stream:
            reply = stream.get_final_message()
        thinking = "".join(one.thinking for one in reply.content if one.type == "thinking")
        text = "".join(one.text for one in reply.content if one.type == "text")
        asked = [one for one in reply.content if one.type == "tool_use"]
        calls = [(one.name, one.input) for one in asked]
        yield Turn(thinking, text, calls, reply.stop_reason == "max_tokens", reply.usage.output_tokens)
        results = [{"type": "tool_result", "tool_use_id": one.id, "content": RESULT} for one in asked]
        history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]


PROTOCOLS = {"chat": chat, "responses": responses, "messages": messages}


def fault_of(turns: Turns) -> str | None:
    seen = []
    for is_first in (True, False):
        seen.append(turn := next(turns))
        print(f"  {turn}", flush=True)
        if turn.is_cut:
            return "the answer was cut; raise --max-tokens"
        if any(marker in turn.text for marker in MARKUP):
            return "the answer holds markup"
        if is_first and not any(name == NAME and "Oslo" in str(values) for name, values in turn.calls):
            return "the model made no call about Oslo"
    if turn.calls:
        return "the model called a tool again"
    if DEGREES not in turn.text:
        return "the answer does not give the tool's result"
    return (
        None if any(one.thinking.strip() for one in seen) else "there was no thinking apart from the answer"
    )


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url", nargs="?", default="http://127.0.0.1:8000")
    parser.add_argument("--only", choices=PROTOCOLS)
    parser.add_argument("--max-tokens", type=int, default=400, help="Of one turn.")
    parser.add_argument("--api-key", default="none")
    arguments = parser.parse_args(words)
    common = {"api_key": arguments.api_key, "max_retries": 0, "timeout": TIMEOUT_S}
    faults = []
    with (
        openai.OpenAI(base_url=f"{arguments.url}/v1", **common) as first,
        anthropic.Anthropic(base_url=arguments.url, **common) as second,
    ):
        ask = {"model": first.models.list().data[0].id, "max_tokens": arguments.max_tokens}
        for name in [arguments.only] if arguments.only else PROTOCOLS:
            print(name, flush=True)
            faults.append(fault := fault_of(PROTOCOLS[name](second if name == "messages" else first, **ask)))
            print(f"  FAILED: {fault}" if fault else "  passed", flush=True)
    return int(any(faults))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
