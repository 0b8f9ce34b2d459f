"""How much of the host's memory a call takes, worked out before it takes it. The figures are CPython's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ninelives.actors.memory import ID_BYTES
from ninelives.lifecycle.validation import ValidRequest
from ninelives.text.slices import SLICE_CHARS

REQUEST_BYTES = 6 << 10  # a request, its text pipeline and its job
TOKEN_BYTES = 320  # of output: its id and text in the log, and a reader's copies
CHAR_BYTES = 16  # of output text, in the log and in a reply
SCORE_BYTES = 80  # one logprob in the log
LOGPROB_BYTES = 100  # the same in a result
MAX_WEIGHED_ITEMS = 1 << 22

_TEMPLATE_COPIES = 10  # of a conversation's text, while it is rendered plain and masked
_JSON_COPIES = 6  # likewise, of the digits and the indentation that a template writes for a schema
_INDENT_CHARS = 4
_MAX_INDENT_CHARS = 70 * _INDENT_CHARS  # no body is nested more deeply
_ITEM_BYTES = 400  # a message or a part of a schema, which is copied a few times
_MARK_BYTES = 250  # a value in a tool call's arguments, parsed and rendered
_TOKENIZER_BYTES = 320  # for each byte that it works on
_UNCHECKED_TOKENS = 1 << 18  # a text is tokenized unless it is surely this far past its limit


@dataclass(slots=True)
class InputSize:
    """The size of an unchecked input."""

    chars: int = 0
    width: int = 1  # of a character: one that is not ASCII can widen the whole prompt
    items: int = 0  # texts, lists and mappings
    numbers: int = 0
    json_chars: int = 0  # of its digits and indentation, were it written as JSON
    marks: int = 0  # brackets and commas in the arguments of tool calls
    arguments: int = 0  # of tool calls
    is_whole: bool = True

    def preparing_bytes(self, max_tokens: int, *, is_chat: bool) -> int:
        """The most that validation holds at once, with the input. A longer text is refused unread."""
        text_bytes = self.chars * self.width
        json_bytes = self.json_chars * self.width if is_chat else 0
        tokens = min(text_bytes + 16 * self.items, max_tokens + _UNCHECKED_TOKENS)
        return (
            text_bytes * (_TEMPLATE_COPIES if is_chat else 2)
            + json_bytes * _JSON_COPIES
            + self.items * _ITEM_BYTES
            + self.marks * _MARK_BYTES
            + (tokens + self.numbers) * ID_BYTES
            + min(text_bytes, 2 * SLICE_CHARS) * _TOKENIZER_BYTES
        )


def weigh(prompt: object, options: Mapping[str, Any], max_items: int = MAX_WEIGHED_ITEMS) -> InputSize:
    """It stops after so many items, so it also ends on a value that holds itself."""
    weight = _weigh([prompt, options], max_items)
    variables = options.get("chat_template_kwargs")
    if weight.is_whole and isinstance(variables, Mapping) and isinstance(prompt, list | tuple):
        # These replace the tokenizer's own, such as `eos_token`, which a template writes in every turn.
        tokens = [one for name, one in variables.items() if isinstance(name, str) and name.endswith("_token")]
        each = _weigh(tokens, max_items)
        weight.chars += len(prompt) * (each.chars + each.json_chars)
    return weight


def _weigh(level: list[Any], max_items: int) -> InputSize:
    weight, indent = InputSize(items=len(level)), 0
    while level:
        inner: list[Any] = []
        weight.json_chars += indent * len(level)
        for item in level:
            if isinstance(item, str):
                weight.chars += len(item)
                weight.width = weight.width if item.isascii() else 4
            elif isinstance(item, int):
                weight.json_chars += item.bit_length() // 3
            elif not isinstance(item, list | tuple | Mapping):
                continue
            elif weight.numbers + len(item) < 16 * max_items and _is_numbers(item):
                weight.numbers += len(item)
                weight.json_chars += (indent + _INDENT_CHARS) * len(item) + sum(
                    map(int.bit_length, item)
                ) // 3
            elif (count := len(item) * (2 if isinstance(item, Mapping) else 1)) > max_items - weight.items:
                weight.items, weight.is_whole = max_items, False
                return weight
            else:
                weight.items += count
                inner += item
                if isinstance(item, Mapping):
                    inner += item.values()
                    _weigh_arguments(item.get("arguments"), weight)
        level, indent = inner, min(indent + _INDENT_CHARS, _MAX_INDENT_CHARS)
    return weight


def _is_numbers(item: object) -> bool:
    return isinstance(item, list | tuple) and set(map(type, item)) == {int}


def _weigh_arguments(arguments: object, weight: InputSize) -> None:
    """Those of a tool call are JSON, which is parsed."""
    if isinstance(arguments, str):
        weight.marks += sum(map(arguments.count, "[{,"))
        weight.arguments += arguments.count('":')
        weight.width = 4 if "\\u" in arguments else weight.width


def score_bytes(alternatives: int | None, each_bytes: int = SCORE_BYTES) -> int:
    """For the scores of one position. Their lists weigh as much as two more."""
    return 0 if alternatives is None else (alternatives + 3) * each_bytes


def held_bytes(valids: Sequence[ValidRequest]) -> int:
    """What a call's requests hold before their first token, with the scores of their prompts."""
    first = valids[0]
    tools_chars = first.splitter_config.size_chars if first.splitter_config else 0
    shared = 3 * ID_BYTES * first.listed_tokens + 4 * len(first.grammar_spec) + 24 * tools_chars
    texts = (*first.stops, first.salt, first.label, first.session)
    shared += 8 * sum(map(len, texts)) + 64 * len(first.stops)
    each_token = 8 + score_bytes(first.sampling.prompt_logprobs)  # a recalled request has a copy of its own
    return shared + sum(
        REQUEST_BYTES + len(valid.prompt) * (each_token + ID_BYTES * (valid.sample == 0)) for valid in valids
    )
