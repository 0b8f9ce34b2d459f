"""The seeded requests of a run. Each has one right answer, which the baseline run records."""

import json
from collections.abc import Sequence
from itertools import cycle
from random import Random
from typing import Any, NamedTuple

from ninelives.chaos.live.formats import FORMATS, TOOL_CALL, Format
from ninelives.chaos.live.marks import NO_FAULT
from ninelives.chaos.live.record import Options

Json = dict[str, Any]
BadBody = tuple[str, bytes, int]
"""A path, a body, and the status that must refuse it."""

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
MAX_MODEL_LEN = 512  # holds every call below, even at a token a character
FORMAT_TOKENS = 160
THINKING_TOKENS = 12

_PREFIXES = (
    "You are the keeper of a lighthouse on a cold northern coast. You have seen forty winters of storms and "
    "wrecks, and you answer every question slowly, in long sentences, with a story from the sea.",
    "The following is a page from an old encyclopedia for curious children. It explains how things work in "
    "plain words, gives one example from daily life, and never leaves a question half answered.",
    "Answer at length.",
)
_QUESTIONS = ("Tell me about", "Write a story about", "List five facts about", "Explain to a child")
_TOPICS = ("cats", "the tides", "a broken clock", "bread", "café crème ☕", "prime numbers", "東京", "bees")
_SAMPLINGS: tuple[Json, ...] = (
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 1.0, "top_k": 40, "min_p": 0.02},
)
_PENALTIES: tuple[Json, ...] = (
    {},
    {"repetition_penalty": 1.2},
    {},
    {"presence_penalty": 0.6, "frequency_penalty": 0.4},
    {},
)


class Call(NamedTuple):
    name: str
    path: str
    body: Json
    replica: int | None = None  # a pin
    format: Format | None = None
    key: str = ""  # in place of the session's

    @property
    def features(self) -> list[str]:
        body = self.body
        marks = {"with an adapter": body.get("model"), "in the background": body.get("background")}
        return [f"to {self.path}", *(name for name, has in marks.items() if has)]

    def with_fields(self, **fields: object) -> "Call":
        return self._replace(body=self.body | fields)


FAULT_CALL = Call(
    "carrier",
    COMPLETIONS,
    {"prompt": " ".join(_PREFIXES[:2]), "max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 1}
    | NO_FAULT,
)
"""The call that the harness marks for a fault."""

BAD_BODIES: tuple[BadBody, ...] = (
    (COMPLETIONS, b'{"prompt": "cut sho', 400),
    (COMPLETIONS, b'{"prompt": "hi", "temperature": NaN}', 400),
    (COMPLETIONS, b'{"prompt": "hi", "max_tokens": -1}', 400),
    (COMPLETIONS, b'{"prompt": [99999999999999999999999]}', 400),
    (COMPLETIONS, b'{"prompt": "\\ud800"}', 400),
    (COMPLETIONS, b'{"prompt": "hi", "logit_bias": {"-5": 1}}', 400),
    (COMPLETIONS, json.dumps({"prompt": [5] * (MAX_MODEL_LEN + 1)}).encode(), 400),
    (COMPLETIONS, b'{"prompt": "hi", "model": "no such model"}', 404),
    (COMPLETIONS, b'{"prompt": "hi", "structured_outputs": {"regex": "(unclosed"}}', 400),
    (COMPLETIONS, b'{"prompt": "hi", "structured_outputs": {"json": {"type": "cat"}}}', 400),
    (CHAT, b'{"messages": []}', 400),
    (CHAT, b'{"messages": [{"content": 7}]}', 400),
    (CHAT, b"[" * 200, 400),
)


def adapter_names(folders: Sequence[str]) -> dict[str, str]:
    return {f"adapter-{number}": folder for number, folder in enumerate(folders)}


def probes(adapters: Sequence[str]) -> list[Call]:
    """One prompt for the model and then for each adapter, so that their answers tell them apart."""
    call = FAULT_CALL.with_fields(max_tokens=48)
    names = (None, *adapter_names(adapters))
    return [call.with_fields(model=name)._replace(name=f"probe of {name or 'the model'}") for name in names]


def make_catalogue(options: Options) -> list[Call]:
    """Features come round at coprime periods, so that a short catalogue has them all and a long one mixes."""
    random, formats, adapters = Random(options.seed), cycle(FORMATS), cycle(adapter_names(options.adapters))
    calls = []
    for index in range(options.calls):
        call = _make_call(index, random, next(formats) if index % 11 in (0, 3, 4, 7) else None)
        if options.adapters and index % 13 in (1, 2, 4, 7, 8, 10):
            call = call.with_fields(model=next(adapters))
        if options.reasoning and call.path == CHAT:
            thinks = index % 17 in (0, 2, 5, 6, 10, 13)
            call = call.with_fields(chat_template_kwargs={"enable_thinking": thinks})
            call = call.with_fields(thinking_token_budget=THINKING_TOKENS) if thinks else call
        calls.append(call)
    return calls


def _make_call(index: int, random: Random, form: Format | None) -> Call:
    prefix, ask = random.choice(_PREFIXES), f"{random.choice(_QUESTIONS)} {random.choice(_TOPICS)}."
    body = {"max_tokens": random.randint(24, 80), "seed": random.getrandbits(32)}
    fields: Json = body | _SAMPLINGS[index % 3] | _PENALTIES[index % 5]
    if index % 7 in (1, 5):
        fields |= {"n": 2 + index % 2, "temperature": 0.9}
    if index % 7 in (2, 6):
        fields |= {"stop": [". ", "\n\n", " and the"], "min_tokens": 8}
    else:
        fields["ignore_eos"] = random.random() < 0.7
    if form:
        fields |= form.fields | {"max_tokens": FORMAT_TOKENS}
    top = random.choice((None, 0, 3))
    if index % 2 and form is not TOOL_CALL:
        fields |= {"prompt": f"{prefix}\n{ask}", "logprobs": top}
        if not form and index % 19 in (1, 9, 13):  # the prompt is scored, which no cached page can do
            fields |= {"echo": True, "logprobs": 1}
        if index % 19 in (9, 15, 17):
            fields |= {"prompt": [fields["prompt"], ask], "bad_words": [" the", "cat"]}
        return Call(f"completion {index}", COMPLETIONS, fields, format=form)
    messages = [{"role": "system", "content": prefix}, {"role": "user", "content": ask}]
    fields |= {"messages": messages, "logprobs": top is not None, "top_logprobs": top}
    return Call(f"chat {index}", CHAT, fields, format=form)
