"""`truncation: "auto"`: drops a conversation's oldest turns until an answer has room."""

from ninelives import Engine
from ninelives.errors import TooLarge
from ninelives.http.fields import Json

ANSWER_TOKENS = 4096  # kept free if the request sets no limit
ANSWER_SHARE = 4  # and never more than one part in so many of the context


async def truncate_to_fit(engine: Engine, messages: list[Json], options: Json) -> tuple[list[Json], Json]:
    """The instructions, the tools and the user's last turn stay, unless even they are too long."""
    context = engine.max_model_len
    most = context - max(1, min(options["max_tokens"] or ANSWER_TOKENS, context // ANSWER_SHARE))
    roles = [message["role"] for message in messages]
    head = next((i for i, role in enumerate(roles) if role not in ("system", "developer")), len(roles))
    asked = max((i for i, role in enumerate(roles) if role == "user"), default=-1)
    # Earlier turns go whole, and then the rounds of the last one's tool loop, each with its results.
    cuts = [head]
    cuts += (i for i in range(head + 1, len(roles)) if roles[i] == ("user" if i <= asked else "assistant"))

    def kept(cut: int) -> list[Json]:
        return [message for i, message in enumerate(messages) if i < head or i == asked or i >= cut]

    uncut = options | {"truncate_prompt_tokens": None}

    async def fits(cut: int) -> bool:
        try:
            return len(await engine.tokenize_chat(kept(cut), **uncut)) <= most
        except TooLarge:
            return False

    low, high, tried = 0, len(cuts) - 1, 0  # most conversations fit whole
    while low < high:
        if await fits(cuts[tried]):
            high = tried
        else:
            low = tried + 1
        tried = (low + high) // 2
    return kept(cuts[low]), {"truncate_prompt_tokens": most} | options
