"""Finds where later chat prompts will leave this one.

Some templates drop earlier reasoning, so the next prompt diverges before this one ends: a few tokens before
it, or at the start of a whole tool loop. Recurrent state can resume there only if it was saved there.
"""

from bisect import bisect_left
from collections.abc import Sequence

from ninelives.errors import InvalidRequest
from ninelives.text.chat import ChatTemplate, Context
from ninelives.text.history import Message, leading_system

_NEXT_TURN: tuple[Message, ...] = (
    {"role": "assistant", "content": ["a"]},
    {"role": "user", "content": ["b"]},
)


def kept_by_later_prompts(
    template: ChatTemplate, messages: list[Message], prompt: str, context: Context
) -> tuple[str, str]:
    """The starts of `prompt` that the next turn, and a new conversation, will repeat. Empty if unknown."""

    def kept_by(later: list[Message]) -> str:
        try:
            return prompt[: shared_length(prompt, template.render(later, context))]
        except InvalidRequest:
            return ""

    return kept_by([*messages, *_NEXT_TURN]), kept_by([*leading_system(messages), _NEXT_TURN[-1]])


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Of two texts, or two tuples. Comparing slices keeps the work out of Python's loop."""
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: one[:length] != other[:length])
