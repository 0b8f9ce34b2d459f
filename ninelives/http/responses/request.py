"""A Responses request, and the chat that it stands for."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from ninelives import InvalidRequest
from ninelives.config.fields import Natural
from ninelives.http.chat_format import (
    CONTINUATION,
    add_format,
    json_format,
    tool_call,
    tool_result,
    user_turn,
)
from ninelives.http.fields import (
    REFUSED_FIELDS,
    SHARED_OPTIONS,
    Body,
    Json,
    StreamFlag,
    doc,
    unsupported_part,
)
from ninelives.http.responses.client_tools import CLIENT_TOOLS
from ninelives.http.responses.tools import Target, flat_name, flat_names, flatten, flatten_choice

TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
UNREAD_PARTS = ("input_audio", "input_video", "input_file")
HOSTED_CALLS = (
    "web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call", "mcp_call",
    "mcp_list_tools", "tool_search_call", "tool_search_output",
)  # fmt: skip
TOOL_LISTS = ("additional_tools", "tool_search_output")  # the model is offered the tools in these items
ECHOED_FIELDS = (
    "instructions", "previous_response_id", "tools", "tool_choice", "parallel_tool_calls", "reasoning",
    "max_output_tokens", "truncation", "top_logprobs", "metadata", "store", "background",
)  # fmt: skip

_CALLED = ("function", "custom_tool", *CLIENT_TOOLS)
_Metadata = dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]]


class Part(msgspec.Struct, omit_defaults=True):
    """A part of an item's content or output. The output of one shell command has no type."""

    type: str = ""
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    stdout: str | None = None
    stderr: str | None = None
    outcome: Json | None = None


class Item(msgspec.Struct, omit_defaults=True):
    """Any item of a conversation. Its type says which of the other fields count."""

    type: str | None = None
    id: str | None = None
    status: str | None = None
    role: Literal["user", "assistant", "system", "developer"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    output: str | list[Part] | None = None
    action: Any = None
    operation: Json | None = None
    execution: str | None = None
    tools: list[Json] | None = None

    @property
    def kind(self) -> str:
        """Its type. A message may leave that out."""
        return self.type or "message"

    @property
    def is_unfinished(self) -> bool:
        """Whether it is an assistant's text or reasoning that was cut, or that a client has begun."""
        is_text = self.kind == "reasoning" or (self.kind == "message" and self.role == "assistant")
        return is_text and self.status in ("in_progress", "incomplete")

    @property
    def is_hosted(self) -> bool:
        return self.type in HOSTED_CALLS and self.execution != "client"


def image_parts(items: list[Item]) -> list[Part]:
    lists = (one for item in items for one in (item.content, item.output) if isinstance(one, list))
    return [part for parts in lists for part in parts if part.type == "input_image" and part.image_url]


def image_bytes(items: list[Item]) -> int:
    """The size of the images in these items, as for `Body.image_bytes`."""
    return sum(len(url) for part in image_parts(items) if (url := part.image_url) and url.isascii())


class TextFormat(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class Text(msgspec.Struct):
    format: TextFormat | None = None


class Reasoning(msgspec.Struct):
    effort: str | None = None


class ResponsesBody(Body, kw_only=True):
    passed: ClassVar = (*SHARED_OPTIONS, "stop", "chat_template_kwargs", "include_reasoning")
    refused: ClassVar = (*REFUSED_FIELDS, "conversation", "prompt")

    input: Annotated[str | list[Item], doc("A user's text, or the items of a conversation.", "Hello")]
    instructions: Annotated[str | None, doc("A system message. A later response does not inherit it.")] = None
    previous_response_id: Annotated[str | None, doc("Carry on from this stored response.")] = None
    tools: Annotated[list[Json], doc("Hosted tools are skipped.")] = []  # noqa: RUF012
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: Text | None = None
    reasoning: Reasoning | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    truncation: Annotated[Literal["auto", "disabled"], doc("`auto` drops the oldest turns to fit.")] = (
        "disabled"
    )
    include: Annotated[list[str], doc("`message.output_text.logprobs` counts.")] = []  # noqa: RUF012
    top_logprobs: Natural = 0
    metadata: Annotated[_Metadata, Meta(max_length=16)] = {}  # noqa: RUF012
    stream: StreamFlag = False
    store: Annotated[bool, doc("Keep the response. Its own `store` says whether it was kept.")] = True
    background: Annotated[bool, doc("Run on without the client. Needs `store`.")] = False

    def options(self, passed: Json, items: Sequence[Item]) -> tuple[Json, dict[str, Target]]:
        """The engine's options for the conversation `items`, and the tool behind each name in them."""
        if self.background and not self.store:
            raise InvalidRequest("background needs store to be true.", "background")
        tools, targets = flatten(self.tools, (one.tools or [] for one in items if one.type in TOOL_LISTS))
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        options = passed | {
            "tools": tools,
            "tool_choice": flatten_choice(self.tool_choice, targets),
            "parallel_tool_calls": self.parallel_tool_calls,
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort if self.reasoning else None,
            "logprobs": self.top_logprobs if has_logprobs else None,
        }
        if items and items[-1].is_unfinished and (_text(items[-1].content) or _text(items[-1].summary)):
            options |= CONTINUATION
        add_format(options, json_format(self._format.type, self._format.schema, "text.format"), "text.format")
        return options, targets

    def chat(self, passed: Json, items: Sequence[Item]) -> tuple[list[Json], Json, dict[str, Target]]:
        """The engine's messages, and what `options` gives."""
        options, targets = self.options(passed, items)
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return system + to_messages(items), options, targets

    def echoed(self, passed: Json) -> Json:
        """The fields that a response repeats from its request."""
        own = {name: getattr(self, name) for name in ECHOED_FIELDS}
        sampling = {name: passed.get(name) for name in ("temperature", "top_p")}
        return own | sampling | {"text": Text(self._format)}

    def image_bytes(self) -> int:
        return image_bytes(self.items)

    def client_field_names(self) -> dict[str, str]:
        names = {"messages": "input", "max_tokens": "max_output_tokens", "logprobs": "top_logprobs"}
        formats = {} if self._format.type == "text" else {"structured_outputs": "text.format"}
        return names | {"reasoning_effort": "reasoning.effort"} | formats

    @property
    def items(self) -> list[Item]:
        return [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    @property
    def _format(self) -> TextFormat:
        return (self.text and self.text.format) or TextFormat("text")


def to_messages(items: Iterable[Item]) -> list[Json]:
    """One assistant turn is several items, and a template needs it as one message."""
    messages: list[Json] = []
    for item in _with_continuations_joined(items):
        match item.kind:
            case "message" if item.role == "assistant":
                _open_turn(messages)["content"].append(_text(item.content))
            case "message" if item.role == "user" and isinstance(item.content, list):
                messages.append(user_turn(list(map(_part, item.content))))
            case "message" if item.role:
                messages.append({"role": item.role, "content": _text(item.content)})
            case "reasoning":
                if text := _text(item.content) or _text(item.summary):
                    _open_turn(messages, must_be_empty=True).setdefault("reasoning", []).append(text)
            case "message":
                raise InvalidRequest("input holds a message with no role.", "input")
            case kind if item.is_hosted or kind == "additional_tools":
                pass
            case "tool_search_output":
                found = ", ".join(flat_names(item.tools or []))
                text = f"These tools can now be called: {found}." if found else "No tool was found."
                messages.append(tool_result(item.call_id, text))
            case kind if kind.endswith("_call") and kind.removesuffix("_call") in _CALLED:
                _open_turn(messages).setdefault("tool_calls", []).append(_call(item))
            case kind if kind.endswith("_call_output") and kind.removesuffix("_call_output") in _CALLED:
                messages.append(tool_result(item.call_id or item.id, _output(item)))
            case kind:
                raise InvalidRequest(
                    f"input holds an item of type {kind!r:.40}, which is not supported.", "input"
                )
    for message in messages:
        if message["role"] == "assistant":
            message["content"] = "\n".join(filter(None, message["content"]))
        if "reasoning" in message:
            message["reasoning"] = "\n".join(message["reasoning"])
    return messages


def _with_continuations_joined(items: Iterable[Item]) -> Iterator[Item]:
    """Join each unfinished text or reasoning with the next item, if that is of the same kind."""
    run: list[Item] = []
    for item in items:
        if run and not (run[-1].is_unfinished and (item.kind, item.role) == (run[-1].kind, run[-1].role)):
            yield _joined(run)
            run = []
        run.append(item)
    if run:
        yield _joined(run)


def _joined(run: list[Item]) -> Item:
    if len(run) == 1:
        return run[0]
    text = "".join(_text(one.content) or _text(one.summary) for one in run)
    return Item(type=run[0].type, role=run[0].role, content=text)


def _open_turn(messages: list[Json], *, must_be_empty: bool = False) -> Json:
    """The assistant's turn at the end of `messages`, which is added if need be."""
    is_open = messages and messages[-1]["role"] == "assistant"
    if not is_open or (must_be_empty and any(map(messages[-1].get, ("content", "tool_calls")))):
        messages.append({"role": "assistant", "content": []})
    return messages[-1]


def _call(item: Item) -> Json:
    name = (item.type or "").removesuffix("_call")
    if known := CLIENT_TOOLS.get(name):
        given = getattr(item, known.field)
        if isinstance(given, dict):  # give back the arguments as the model wrote them
            added = known.defaults()
            ordered = dict.fromkeys(known.parameters["properties"]) | given
            given = {key: value for key, value in ordered.items() if value not in (None, added.get(key))}
        return tool_call(item.call_id, name, given)
    arguments = {"input": item.input or ""} if item.type == "custom_tool_call" else item.arguments
    return tool_call(item.call_id, flat_name(item.name or "", item.namespace), arguments)


def _output(item: Item) -> Sequence[str | Json]:
    """What a tool returned. A patch that applies may return nothing but its status."""
    status = [f"Status: {item.status}"] if item.type == "apply_patch_call_output" and item.status else []
    if not isinstance(item.output, list):
        return [*status, *filter(None, [item.output])]
    return [*status, *map(_output_part, item.output)]


def _output_part(part: Part) -> str | Json:
    if part.type in UNREAD_PARTS:
        return {"type": part.type}
    if part.outcome is None:
        return _part(part)
    is_late = part.outcome.get("type") == "timeout"
    outcome = "The command timed out." if is_late else f"Exit code: {part.outcome.get('exit_code')}"
    return "\n".join(filter(None, (part.stdout, part.stderr and f"stderr: {part.stderr}", outcome)))


def _part(part: Part) -> str | Json:
    return {"type": part.type, "image_url": part.image_url} if part.type == "input_image" else _text([part])


def _text(content: str | list[Part] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.type not in TEXT_PARTS:
            raise unsupported_part(part.type, "input")
    return "\n".join(part.text or part.refusal or "" for part in content)
