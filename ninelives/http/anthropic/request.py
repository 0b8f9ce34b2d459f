"""A Messages request, and the chat that it stands for."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from ninelives import InvalidRequest
from ninelives.config.fields import Natural, read_field
from ninelives.http.anthropic.signatures import reasoning_in
from ninelives.http.anthropic.tools import Tool
from ninelives.http.chat_format import (
    CONTINUATION,
    add_format,
    named_tool,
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

# Claude Code puts a hash of each request in this block, which would end every hit in the prefix cache.
BILLING_HEADER = "x-anthropic-billing-header"


class Block(msgspec.Struct):
    """Any block of content. Its type says which of the other fields count."""

    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    is_error: bool | None = None
    content: "str | list[Block] | dict[str, Any] | None" = None
    tool_name: str | None = None
    title: str | None = None
    context: str | None = None  # of a document
    source: Any = None

    @property
    def is_hidden(self) -> bool:
        """Whether it holds what only Anthropic can read, or the work of a tool that Anthropic hosts."""
        is_hosted = self.type in ("server_tool_use", "mcp_tool_use") or self.type.endswith("_tool_result")
        return is_hosted or self.type == "redacted_thinking"

    @property
    def is_file(self) -> bool:
        kind = self.source.get("type") if isinstance(self.source, dict) else None
        return self.type == "document" and kind not in ("text", "content")


class Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[Block]


class ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def options(self) -> Json:
        choice = {"any": "required", "tool": named_tool(self.name or "")}.get(self.type, self.type)
        return {"tool_choice": choice, "parallel_tool_calls": not self.disable_parallel_tool_use}


class Thinking(msgspec.Struct):
    type: Annotated[str, doc("`disabled` turns thinking off, and any other type on.")]
    budget_tokens: Natural | None = None
    display: Annotated[str | None, doc("`omitted` moves the thinking into its signature.")] = None


class OutputFormat(msgspec.Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(msgspec.Struct):
    effort: Literal["minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    format: OutputFormat | None = None


class CountBody(Body, kw_only=True):
    passed: ClassVar[tuple[str, ...]] = ("chat_template_kwargs",)
    refused: ClassVar = (*REFUSED_FIELDS, "mcp_servers")

    messages: Annotated[
        list[Message],
        msgspec.Meta(min_length=1),
        doc("A final assistant message is continued.", [{"role": "user", "content": "Hello"}]),
    ]
    system: str | list[Block] = ""
    tools: list[Tool] = []  # noqa: RUF012
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None

    def chat(self, passed: Json) -> tuple[list[Json], Json]:
        """The engine's messages and options."""
        messages = [*_system(self.system, "system")]
        messages += [turn for message in self.messages for turn in _turns(message)]
        options = passed | {"tools": list(filter(None, (tool.function() for tool in self.tools)))}
        options |= self.tool_choice.options() if self.tool_choice else {}
        options |= self._thinking_options(passed)
        if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            if messages[-1]["content"] or "reasoning" in messages[-1]:
                options |= CONTINUATION
            else:
                messages.pop()
        return messages, options

    def image_bytes(self) -> int:
        blocks = [block for one in self.messages if isinstance(one.content, list) for block in one.content]
        blocks += [inner for one in blocks if isinstance(one.content, list) for inner in one.content]
        sources = (one.source for one in blocks if one.type == "image" and isinstance(one.source, dict))
        return sum(
            len(data) for one in sources if isinstance(data := one.get("data"), str) and data.isascii()
        )

    def _thinking_options(self, passed: Json) -> Json:
        """`thinking` names no effort, and an effort does not turn thinking on. The client's variables win."""
        thinking, effort = self.thinking, self.output_config and self.output_config.effort
        if thinking and thinking.type == "disabled":
            return {"reasoning_effort": "none"}
        variables = {"enable_thinking": True} if thinking else {}
        own = read_field("chat_template_kwargs", passed.get("chat_template_kwargs", {}), Json)
        merged = variables | ({"reasoning_effort": effort} if effort else {}) | own
        options: Json = {"chat_template_kwargs": merged}
        if thinking and thinking.budget_tokens is not None:
            options["thinking_token_budget"] = thinking.budget_tokens
        return options


class MessagesBody(CountBody, kw_only=True):
    passed: ClassVar = (*CountBody.passed, *SHARED_OPTIONS)

    max_tokens: Annotated[int, msgspec.Meta(ge=1), doc("Clamped to what the context leaves.", 64)]
    stop_sequences: list[str] = []  # noqa: RUF012
    stream: StreamFlag = False
    output_format: Annotated[OutputFormat | None, doc("The earlier name of `output_config.format`.")] = None

    def chat(self, passed: Json) -> tuple[list[Json], Json]:
        messages, options = super().chat(passed)
        for field, output in self._formats().items():
            add_format(options, {"json": output.schema}, field)
        return messages, options | {"max_tokens": self.max_tokens, "stop": self.stop_sequences or None}

    def client_field_names(self) -> dict[str, str]:
        field = next(iter(self._formats()), "structured_outputs")
        return {"stop": "stop_sequences", "structured_outputs": field}

    @property
    def hides_thinking(self) -> bool:
        return self.thinking is not None and self.thinking.display == "omitted"

    def _formats(self) -> dict[str, OutputFormat]:
        newer = self.output_config.format if self.output_config else None
        both = {"output_format": self.output_format, "output_config.format": newer}
        return {field: output for field, output in both.items() if output}


def _blocks(content: str | list[Block]) -> list[Block]:
    blocks = [Block("text", text=content)] if isinstance(content, str) else content
    return [block for block in blocks if not block.is_hidden]


def _system(content: str | list[Block], field: str) -> Iterator[Json]:
    texts = [_text(block, field) for block in _blocks(content)]
    # A proxy may have joined the blocks, so only the header's own line goes.
    texts = [text.partition("\n")[2] if text.startswith(BILLING_HEADER) else text for text in texts]
    if text := "\n".join(filter(None, texts)):
        yield {"role": "system", "content": text}


def _turns(message: Message) -> Iterator[Json]:
    blocks = _blocks(message.content)
    if message.role == "system":
        yield from _system(blocks, "messages")
    elif message.role == "assistant":
        yield _assistant(blocks)
    else:
        results = [block for block in blocks if block.type == "tool_result"]
        for result in results:
            yield tool_result(result.tool_use_id, _result_parts(result))
        if len(results) < len(blocks) or not results:
            yield user_turn([_part(block) for block in blocks if block.type != "tool_result"])


def _assistant(blocks: list[Block]) -> Json:
    texts = (_text(block, "messages") for block in blocks if block.type not in ("thinking", "tool_use"))
    turn: Json = {"role": "assistant", "content": "\n".join(texts)}
    thoughts = (one.thinking or reasoning_in(one.signature) for one in blocks if one.type == "thinking")
    if reasoning := "".join(thoughts):
        turn["reasoning"] = reasoning
    if calls := [block for block in blocks if block.type == "tool_use"]:
        turn["tool_calls"] = [tool_call(one.id, one.name, one.input) for one in calls]
    return turn


def _part(block: Block) -> str | Json:
    if block.type != "image":
        return _text(block, "messages")
    match block.source:
        case {"type": "base64", "data": str(data)}:
            return {"type": "image", "url": f"data:;base64,{data}"}  # its content tells its format
        case {"type": "url", "url": str(url)}:
            return {"type": "image", "url": url}
    return {"type": "image"}


def _text(block: Block, field: str) -> str:
    source = block.source if isinstance(block.source, dict) else {}
    match block.type, source.get("type"):
        case "text", _ if block.text is not None:
            return block.text
        case "tool_reference", _:
            return f"The tool {block.tool_name} is available."
        case "search_result", _:
            body = _inner_text(block, field)
        case "document", "text":
            body = read_field(field, source.get("data"), str)
        case "document", "content":
            body = _inner_text(read_field(field, source, Block), field)
        case "text" | "thinking" | "tool_use" | "tool_result", _:
            raise InvalidRequest(f"{field} holds a {block.type} block that is empty or out of place.", field)
        case _:
            raise unsupported_part(block.type, field)
    address = block.source if isinstance(block.source, str) else None
    return "\n".join(filter(None, (block.title, address, block.context, body)))


def _inner_text(block: Block, field: str) -> str:
    return "\n".join(_text(inner, field) for inner in _inner_blocks(block, field))


def _inner_blocks(block: Block, field: str) -> list[Block]:
    if isinstance(block.content, dict):
        raise InvalidRequest(f"The content of a block in {field} must be text or a list of blocks.", field)
    return _blocks(block.content or "")


def _result_parts(result: Block) -> list[str | Json]:
    parts: list[str | Json] = [
        {"type": block.type} if block.is_file else _part(block) for block in _inner_blocks(result, "messages")
    ]
    if not result.is_error:
        return parts
    return [f"Error: {parts[0]}", *parts[1:]] if parts and isinstance(parts[0], str) else ["Error: ", *parts]
