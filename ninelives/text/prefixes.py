"""Finds the prefixes that later chat prompts will share with this one.

Some templates drop earlier reasoning, so the next prompt diverges before this one ends: a few tokens before
it, or at the start of a whole tool loop. Recurrent state can resume there only if it was saved there.
"""

from bisect import bisect_left
from collections.abc import Sequence

from ninelives.errors import InvalidRequest
from ninelives.text.chat import ChatTemplate
from ninelives.text.harmony.template import HarmonyTemplate
from ninelives.text.history import Message, leading_system
from ninelives.text.rendering import TemplateContext

_NEXT_TURN: tuple[Message, ...] = (
    {"role": "assistant", "content": ["a"]},
    {"role": "user", "content": ["b"]},
)


def prefixes_of_later_prompts(
    template: ChatTemplate | HarmonyTemplate, messages: list[Message], prompt: str, context: TemplateContext
) -> tuple[str, str]:
    """The starts of `prompt` that the next turn, and a new conversation, will repeat. Empty if unknown."""

    def shared_with(later: list[Message]) -> str:
        try:
            return prompt[: common_prefix_length(prompt, template.render(later, context))]
        except InvalidRequest:
            return ""

    return shared_with([*messages, *_NEXT_TURN]), shared_with([*leading_system(messages), _NEXT_TURN[-1]])


def common_prefix_length(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the common prefix of two texts or tuples.

    Comparing slices keeps the work out of Python's loop.
    """
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: one[:length] != other[:length])
