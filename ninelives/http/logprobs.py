"""Logprobs as the protocols write them."""

from collections.abc import Sequence

from ninelives import Choice, Logprob
from ninelives.http.fields import Json

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def finite_value(logprob: Logprob) -> float:
    return max(logprob.logprob, LOWEST_LOGPROB)


def token_string(logprob: Logprob, as_id: bool) -> str:
    return f"token_id:{logprob.token_id}" if as_id else logprob.text


def logprob_entry(logprob: Logprob, as_id: bool = False) -> Json:
    """A token with its alternatives, as chats and responses write them."""

    def one(token: Logprob) -> Json:
        return {
            "token": token_string(token, as_id),
            "logprob": finite_value(token),
            "bytes": list(token.piece),
        }

    return one(logprob) | {"top_logprobs": [one(other) for other in logprob.top]}


def prompt_logprob_entries(choice: Choice, alternatives: int | None) -> Sequence[Json | None] | None:
    """vLLM's `prompt_logprobs`: by token id, for every position but the first."""
    if alternatives is None:
        return None
    return [None] + [
        {
            str(one.token_id): {"logprob": finite_value(one), "rank": one.rank, "decoded_token": one.text}
            for one in (*entry.top[:alternatives], entry)
        }
        for entry in choice.prompt_logprobs
    ]
