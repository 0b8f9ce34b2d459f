"""POST /tokenize and /detokenize"""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, ClassVar

from ninelives import InvalidRequest
from ninelives.actors.memory import ID_BYTES
from ninelives.http.endpoint import Answer, Call, endpoint
from ninelives.http.fields import Body, Json, doc
from ninelives.http.openai.chat import TEMPLATE_OPTIONS, Messages

# The context is the limit if it is longer. Decoding holds the GIL.
MAX_DECODED_TOKENS = 1 << 17
INLINE_TOKENS = 2048  # more are decoded in a thread
DECODED_TOKEN_BYTES = 512  # one token, while it is decoded and then written


class TokenizeBody(Body, kw_only=True):
    passed: ClassVar = TEMPLATE_OPTIONS

    prompt: Annotated[str | None, doc("Give this or `messages`.", "Once upon")] = None
    messages: Messages | None = None
    add_special_tokens: Annotated[bool | None, doc("By default, for a prompt but not for a chat.")] = None
    return_token_strs: bool = False


class DetokenizeBody(Body, kw_only=True):
    tokens: Annotated[list[int], doc("Token ids.", [1, 2, 3])]

    def client_field_names(self) -> dict[str, str]:
        return {"token_ids": "tokens"}


@endpoint(TokenizeBody)
async def tokenize(call: Call, body: TokenizeBody, passed: Json) -> Answer:
    """The token ids of a text, or of a chat as its template renders it."""
    engine, special = call.engine, body.add_special_tokens
    if body.prompt is not None and body.messages is None:
        tokens = await engine.tokenize(body.prompt, add_special_tokens=special is not False)
    elif body.messages is not None and body.prompt is None:
        tokens = await engine.tokenize_chat(body.messages, **passed, add_special_tokens=special)
    else:
        raise InvalidRequest(
            "Give one of prompt and messages.", "messages" if body.prompt is None else "prompt"
        )
    await call.hold(ID_BYTES * len(tokens))
    strings = None
    if body.return_token_strs:
        _check_count(call, tokens, "return_token_strs")
        strings = await call.compute(partial(engine.token_strings, tokens), DECODED_TOKEN_BYTES * len(tokens))
    reply = {"count": len(tokens), "max_model_len": engine.max_model_len, "tokens": tokens}
    return call.answer(reply | {"token_strs": strings})


@endpoint(DetokenizeBody)
async def detokenize(call: Call, body: DetokenizeBody, passed: Json) -> Answer:
    """The text of token ids, special ones included."""
    _check_count(call, body.tokens, "tokens")
    return call.answer({"prompt": await text_of(call, body.tokens)})


async def text_of(call: Call, token_ids: Sequence[int]) -> str:
    if len(token_ids) <= INLINE_TOKENS:
        return call.engine.detokenize(token_ids)
    return await call.compute(
        partial(call.engine.detokenize, token_ids), DECODED_TOKEN_BYTES * len(token_ids)
    )


def _check_count(call: Call, tokens: list[int], field: str) -> None:
    limit = max(MAX_DECODED_TOKENS, call.engine.max_model_len)
    if len(tokens) > limit:
        raise InvalidRequest(
            f"{field} asks for the text of {len(tokens)} tokens; the limit is {limit}.", field
        )
