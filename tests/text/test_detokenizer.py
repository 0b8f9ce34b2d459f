"""Incremental text against the tokenizers library's own decoding of the whole."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers

from ninelives.text.detokenizer import Detokenizer
from ninelives.text.tokenizer import SLICE_CHARS, Tokenizer
from tests.support.engines import SMOL

TEXT = st.text(st.sampled_from("the cat\n é中🙂") | st.characters(codec="utf-8", exclude_characters="▁�"))
WORDS = ["▁", "t", "h", "e", "é", "▁t", "▁th", "▁the", "▁▁"]


@pytest.fixture(scope="module")
def byte_level():
    backend = Backend.from_pretrained(SMOL)
    return backend, Tokenizer(backend)


@pytest.fixture(scope="module")
def byte_fallback():
    """Laid out as Llama 2's is."""
    pieces = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
    merges = [("▁", "t"), ("▁t", "h"), ("▁th", "e"), ("▁", "▁")]
    backend = Backend(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(pieces[:2])
    return backend, Tokenizer(backend)


def pieces_of(tokenizer, token_ids, skip=True):
    detokenizer = Detokenizer(tokenizer, skip_special_tokens=skip)
    return [*map(detokenizer.push, token_ids), detokenizer.flush()]


@given(token_ids=st.lists(st.integers(0, 280) | st.integers(0, 49_200)), skip=st.booleans())
def test_any_byte_level_tokens_read_as_the_library_decodes_them(byte_level, token_ids, skip):
    backend, tokenizer = byte_level
    assert "".join(pieces_of(tokenizer, token_ids, skip)) == backend.decode(token_ids, skip)


def test_every_token_of_a_real_vocabulary_is_spelled_as_the_library_spells_it(byte_level):
    backend, tokenizer = byte_level
    ids = range(backend.get_vocab_size())
    expected = backend.decode_batch([[i] for i in ids], skip_special_tokens=False)
    assert [tokenizer.piece(i).decode(errors="replace") for i in ids] == expected


@given(text=TEXT)
def test_a_character_split_over_tokens_arrives_whole(byte_level, byte_fallback, text):
    for backend, tokenizer in (byte_level, byte_fallback):
        before, token_ids = backend.encode("the").ids, backend.encode(text).ids
        pieces = pieces_of(tokenizer, token_ids)
        assert "the" + "".join(pieces) == backend.decode(before + token_ids)
        assert pieces[-1] == ""


@given(runs=st.lists(st.tuples(st.lists(st.integers(0x80, 0xC1), max_size=4), st.sampled_from(WORDS))))
def test_stray_fallback_bytes_read_as_the_library_decodes_them(byte_fallback, runs):
    backend, tokenizer = byte_fallback
    token_ids = [i for stray, word in runs for i in (*(2 + b for b in stray), backend.token_to_id(word))]
    expected = backend.decode([backend.token_to_id("t"), *token_ids])
    assert "t" + "".join(pieces_of(tokenizer, token_ids)) == expected


@given(data=st.binary())
def test_invalid_fallback_bytes_cost_only_themselves(byte_fallback, data):
    """The library replaces a whole run for one bad byte. A stream has already sent the run's start."""
    text = "".join(pieces_of(byte_fallback[1], [2 + byte for byte in data]))
    assert text == data.decode(errors="replace")


@pytest.mark.parametrize("unit", ["a", " ", "🙂", "The mill stood by the river. "], ids=ascii)
def test_only_a_text_that_is_too_long_is_refused_untokenized(byte_level, unit):
    backend, tokenizer = byte_level
    text = unit * (16 * SLICE_CHARS // len(unit) + 1)
    count = len(backend.encode(text).ids)
    assert not tokenizer.surely_exceeds(text, count)
    assert tokenizer.surely_exceeds(text, count // 2)
