"""Finds where a conversation's next turn will leave this turn's prompt.

Some templates drop earlier reasoning, so the next prompt diverges before this one ends: a few tokens before
it, or at the start of a whole tool loop. Recurrent state can resume there only if it was saved there.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

from ninelives.errors import InvalidRequest
from ninelives.text.chat import render_chat
from ninelives.text.tokenizer import Template

_NEXT_TURN = ({"role": "assistant", "content": "a"}, {"role": "user", "content": "b"})


def kept_by_next_turn(
    template: Template | None, messages: Any, prompt: str, variables: Mapping[str, Any]
) -> str:
    """The start of `prompt` that the next user turn will repeat. It is empty if there is no telling."""
    try:
        later = render_chat(
            template,
            [*messages, *_NEXT_TURN],
            add_generation_prompt=True,
            continue_final_message=False,
            variables=variables,
        )
    except InvalidRequest:
        return ""
    return prompt[: shared_length(prompt, later)]


def shared_length(one: Sequence[object], other: Sequence[object]) -> int:
    """Of two texts, or two tuples. Comparing slices keeps the work out of Python's loop."""
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: one[:length] != other[:length])
