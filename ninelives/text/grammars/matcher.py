"""llguidance's matchers, as the grammar sandbox checks them and the worker runs them."""

from types import SimpleNamespace
from typing import Any

import msgspec
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ninelives.text.grammars.lark import write_grammar
from ninelives.text.grammars.spec import Vocabulary, read_grammar_spec

# The fuel of one token's mask, and the memory of one matcher.
LIMITS: dict[str, Any] = {"step_lexer_fuel": 200_000, "step_max_items": 50_000, "max_lexer_states": 100_000}
# Fuel counts items, but an ambiguous grammar's work is cubic in the items of a row. Only a client's own
# Lark or GBNF can keep a row growing.
MAX_ROW_ITEMS, MAX_CLIENT_ROW_ITEMS = 2000, 500


class Matchers:
    """Compiles matchers for one vocabulary.

    Their end-of-text token is `end`, one past the model's last, as each request has its own stop tokens.
    """

    def __init__(self, packed_vocabulary: bytes) -> None:
        vocabulary = msgspec.msgpack.decode(packed_vocabulary, type=Vocabulary)
        self.pieces, self.end = vocabulary.pieces, len(vocabulary.pieces)
        wrapper = TokenizerWrapper(
            _TokenizerAdapter(
                tokens=[*vocabulary.pieces, b"<end of the grammar>"],
                special_token_ids=[*vocabulary.specials, self.end],
                eos_token_id=self.end,
                bos_token_id=None,
            )
        )
        self._tokenizer = LLTokenizer(wrapper)

    def compile(self, spec: str) -> LLMatcher:
        """Raises ValueError, or whatever else a bad spec makes it raise."""
        parsed = read_grammar_spec(spec)
        row_items = MAX_CLIENT_ROW_ITEMS if parsed.has_client_grammar else MAX_ROW_ITEMS
        limits = LLParserLimits(**LIMITS, max_items_in_row=row_items, verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, write_grammar(parsed), log_level=0, limits=limits)
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher


class _TokenizerAdapter(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        """llguidance tokenizes only to force tokens, which the grammars turn off."""
        return []
