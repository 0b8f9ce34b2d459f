"""The Responses and Messages APIs: chats are also sent in their forms, and their replies read as a chat's."""

import json

from ninelives.chaos.live.catalogue import CHAT, MESSAGES, RESPONSES, Call, Json

_CHAT_ONLY = ("messages", "tools", "tool_choice", "logprobs", "top_logprobs", "max_tokens", "stop")
_RESPONSE_ENDINGS = {"completed": "stop", "incomplete": "length"}
_DELTAS = {
    "response.output_text.delta": "content",
    "response.function_call_arguments.delta": "content",
    "response.reasoning_text.delta": "reasoning",
}


def in_other_protocols(catalogue: list[Call]) -> list[Call]:
    """Neither API takes several choices or a video. Of three such calls, one runs in the background."""
    chats = [
        call
        for call in catalogue
        if call.path == CHAT and "n" not in call.body and "video_url" not in str(call.body["messages"])
    ]
    return [
        _as_message(call) if turn % 3 == 1 else _as_response(call, in_background=turn % 3 == 2)
        for turn, call in enumerate(chats)
    ]


def _split(call: Call) -> tuple[Json, str, list[Json], Json | None]:
    """The fields that every API shares, the system's text, the user's parts, and the forced tool."""
    *systems, user = (message["content"] for message in call.body["messages"])
    shared = {name: value for name, value in call.body.items() if name not in _CHAT_ONLY}
    parts = [{"type": "text", "text": user}] if isinstance(user, str) else user
    return (
        shared,
        "".join(systems),
        parts,
        call.body["tools"][0]["function"] if "tools" in call.body else None,
    )


def _as_response(call: Call, *, in_background: bool) -> Call:
    body, system, parts, tool = _split(call)
    content = [
        {"type": "input_text", "text": part["text"]}
        if "text" in part
        else {"type": "input_image", "image_url": part["image_url"]["url"]}
        for part in parts
    ]
    body |= {
        "instructions": system,
        "input": [{"role": "user", "content": content}],
        "max_output_tokens": call.body["max_tokens"],
        "top_logprobs": call.body["top_logprobs"],
        "background": in_background,
    }
    if tool:
        body["tools"] = [{"type": "function", **tool}]
        body["tool_choice"] = {"type": "function", "name": tool["name"]}
    kind = "a background response" if in_background else "a response"
    return call._replace(name=f"{call.name}, as {kind}", path=RESPONSES, body=body)


def _as_message(call: Call) -> Call:
    body, system, parts, tool = _split(call)
    content = [part if "text" in part else _image_block(part["image_url"]["url"]) for part in parts]
    body |= {
        "system": system,
        "messages": [{"role": "user", "content": content}],
        "max_tokens": call.body["max_tokens"],
        "stop_sequences": call.body.get("stop"),
    }
    if tool:
        body["tools"] = [{"name": tool["name"], "input_schema": tool["parameters"], "strict": True}]
        body["tool_choice"] = {"type": "tool", "name": tool["name"]}
    return call._replace(name=f"{call.name}, as a message", path=MESSAGES, body=body)


def _image_block(url: str) -> Json:
    source = {"type": "base64", "media_type": "image/jpeg", "data": url.partition(",")[2]}
    return {"type": "image", "source": source}


def as_chat_frame(frame: Json) -> Json:
    """Neither API gives token ids, so the number of tokens stands as the `stop_reason`."""
    match frame:
        case {"object": "response", "output": output}:
            parts = [part for item in output for part in item.get("content", [item])]
            texts = [(part["type"], part.get("text") or part.get("arguments", "")) for part in parts]
            return _response_frame(frame, _message(texts))
        case {"response": response}:
            return _response_frame(response, {})
        case {"type": kind, "delta": text} if kind in _DELTAS:
            return _frame({}, {_DELTAS[kind]: text})
        case {"type": "message"}:
            return _frame(frame, _message(list(map(_block, frame["content"]))), **_ending(frame, frame))
        case {"type": "message_start", "message": message}:
            return _frame(message, {})
        case {"type": "content_block_delta", "delta": delta}:
            return _frame({}, _message([_block(delta)]))
        case {"type": "message_delta", "delta": delta}:
            return _frame({}, {}, **_ending(delta, frame))
    return frame


def _frame(head: Json, message: Json, **choice: object) -> Json:
    return head | {"choices": [{"index": 0, "message": message, **choice}]}


def _message(texts: list[tuple[str, str]]) -> Json:
    message = {"content": "", "reasoning": ""}
    for kind, text in texts:
        message["reasoning" if kind.startswith(("reasoning", "thinking")) else "content"] += text
    return message


def _response_frame(response: Json, message: Json) -> Json:
    """Its events may leave out the logprobs of its last tokens, so all are taken from its end."""
    if response["status"] not in _RESPONSE_ENDINGS:
        return _frame(response, {})
    parts = [part for item in response["output"] for part in item.get("content", ())]
    return _frame(
        response,
        message,
        logprobs={"content": [entry for part in parts for entry in part.get("logprobs", ())]},
        finish_reason=_RESPONSE_ENDINGS[response["status"]],
        stop_reason=response["usage"]["output_tokens"],
    )


def _block(block: Json) -> tuple[str, str]:
    """A call's arguments come whole: as an object in a plain reply, and as its text in a stream."""
    arguments = json.loads(block["partial_json"]) if "partial_json" in block else block.get("input")
    text = block.get("text", block.get("thinking", "")) if arguments is None else json.dumps(arguments)
    return block["type"], str(text)


def _ending(ending: Json, counted: Json) -> Json:
    return {
        "finish_reason": "length" if ending["stop_reason"] == "max_tokens" else "stop",
        "stop_reason": ending["stop_sequence"] or counted["usage"]["output_tokens"],
    }
