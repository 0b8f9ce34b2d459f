"""POST /inference/v1/generate, which takes and gives token ids, and the two routes that render for it."""

from collections.abc import Iterator
from typing import Annotated, ClassVar

from ninelives import Choice, Delta, InvalidRequest, Options, Rendered, Result, Stream
from ninelives.actors.memory import ID_BYTES
from ninelives.http.body import MAX_BODY_BYTES
from ninelives.http.endpoint import Answer, Call, endpoint
from ninelives.http.fields import ALL_FIELDS, REFUSED_FIELDS, Json, doc, refuse
from ninelives.http.logprobs import logprob_entry, prompt_logprob_entries
from ninelives.http.openai.chat import ChatBody
from ninelives.http.openai.choices import ChoicesReply, StreamedBody
from ninelives.http.openai.completions import CompletionBody
from ninelives.http.replies import encode
from ninelives.http.spelling import refuse_typos

TOP_LEVEL_OPTIONS = ("request_id", "session_id", "cache_salt", "priority")  # at the body's top level
HEADER_OPTIONS = ("trace_headers", "data_parallel_rank")  # never in the body
RENDERED_BYTES = 4 << 10  # one body as objects, less its prompt
SAMPLING_PARAMS = tuple(
    name for name in Options.__struct_fields__ if name not in (*HEADER_OPTIONS, "adapter")
)


class GenerateBody(StreamedBody, kw_only=True):
    passed: ClassVar = TOP_LEVEL_OPTIONS

    token_ids: Annotated[list[int], doc("The prompt.", [1, 2, 3])]
    sampling_params: Annotated[Json, doc("The engine's options.")] = {}  # noqa: RUF012

    def options(self, passed: Json) -> Json:
        given = self.sampling_params
        refuse(given, (*REFUSED_FIELDS, "extra_args", "guided_decoding", "adapter"))
        refuse_typos(given, SAMPLING_PARAMS, ALL_FIELDS)
        options = {name: given[name] for name in SAMPLING_PARAMS if name in given}
        options |= {name: value for name, value in passed.items() if value != ""}  # no salt is dropped
        self.check_streaming(options)
        return options

    def client_field_names(self) -> dict[str, str]:
        return {"prompt": "token_ids"}


@endpoint(GenerateBody)
async def generate(call: Call, body: GenerateBody, passed: Json) -> Answer:
    """Continue token ids with token ids."""
    options = body.options(passed)
    stream = await call.enter(call.engine.stream(body.token_ids, **options))
    return GenerateReply(call, body, stream, options).send


@endpoint(ChatBody)
async def render_chat(call: Call, body: ChatBody, passed: Json) -> Answer:
    """Turn a chat into a body for /inference/v1/generate, and run nothing."""
    rendered = await call.engine.render_chat(body.messages, **body.options(passed))
    return call.answer(_generate_body(call, body, rendered, f"chatcmpl-{passed['request_id']}"))


@endpoint(CompletionBody)
async def render_completion(call: Call, body: CompletionBody, passed: Json) -> Answer:
    """Turn each prompt into a body for /inference/v1/generate, and run nothing."""
    prompts = await call.engine.render(body.unchecked_prompt, **body.options(passed))
    name = f"cmpl-{passed['request_id']}"
    without_prompt = _generate_body(call, body, Rendered([], prompts[0].options), name)
    repeated_bytes = len(prompts) * len(encode(without_prompt))
    if len(prompts) > 1 and repeated_bytes > MAX_BODY_BYTES:
        raise InvalidRequest(
            f"prompt lists {len(prompts)} prompts, and each repeats the options, which makes "
            f"{repeated_bytes} bytes; the limit is {MAX_BODY_BYTES}. Send fewer at a time.",
            "prompt",
        )
    await call.hold(
        2 * repeated_bytes + sum(RENDERED_BYTES + ID_BYTES * len(one.token_ids) for one in prompts)
    )
    return call.answer([_generate_body(call, body, one, f"{name}-{i}") for i, one in enumerate(prompts)])


def _generate_body(call: Call, body: StreamedBody, rendered: Rendered, request_id: str) -> Json:
    options = dict(rendered.options)
    options.pop("adapter", None)  # `model` names it
    if body.stream:
        options.pop("prompt_logprobs", None)  # `echo` asked for them, and that route cannot stream them
    return {
        "request_id": request_id,
        "model": call.model,
        "token_ids": rendered.token_ids,
        "sampling_params": {k: v for k, v in options.items() if k not in TOP_LEVEL_OPTIONS + HEADER_OPTIONS},
        "stream": body.stream,
        "stream_options": body.stream_options,
        "session_id": options.get("session_id") or None,
        "cache_salt": options.get("cache_salt") or None,
        "priority": options.get("priority", 0),
        "features": None,
        "kv_transfer_params": None,
    }


class GenerateReply(ChoicesReply):
    def __init__(self, call: Call, body: GenerateBody, stream: Stream, options: Json) -> None:
        super().__init__(call, body, stream)
        self._id = call.reply_id("generate-tokens-", stream)
        self._has_logprobs = options.get("logprobs") is not None
        self._prompt_logprobs: int | None = options.get("prompt_logprobs")

    def head(self, *, is_chunk: bool) -> Json:
        return {"request_id": self._id}

    def full_choice(self, choice: Choice) -> Json:
        return self._choice(choice)

    def chunk_choices(self, delta: Delta) -> Iterator[tuple[Json, Json]]:
        yield self._choice(delta), {}

    def extra_fields(self, result: Result) -> Json:
        return {"prompt_logprobs": prompt_logprob_entries(result, self._prompt_logprobs)}

    def _choice(self, delta: Delta) -> Json:
        entries = [logprob_entry(entry, as_id=True) for entry in delta.logprobs]
        return {
            "index": delta.index,
            "token_ids": delta.token_ids,
            "logprobs": {"content": entries} if self._has_logprobs else None,
            "finish_reason": "stop" if delta.finish_reason == "tool_calls" else delta.finish_reason,
        }
