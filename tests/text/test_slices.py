"""A long text is tokenized in slices, and gets the ids that the tokenizer gives it whole."""

from random import Random

import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from ninelives.text import tokenizer as ours
from ninelives.text.slices import SLICE_CHARS
from tests.support.engines import SMOL

UNITS = (
    "the",
    " cat",
    " sat",
    "-",
    "=",
    "7",
    "0",
    "\n",
    " ",
    "  ",
    "漢",
    "🐈",
    "e\u0301",
    "'s",
    "<|im_end|>",
    "ab",
)
QWEN_SPLIT = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def mixed(seed, longest_run):
    random, text = Random(seed), ""
    while len(text) < 3 * SLICE_CHARS:
        unit = random.choice(UNITS)
        text += unit * random.choice(
            (1, 1, 1, 2, 5, 20 if unit.isspace() else random.randint(1, longest_run))
        )
    return text


TEXTS = [
    mixed(1, 3),
    mixed(2, 40),
    mixed(3, 3000),
    *("a" + unit * 40_000 for unit in ("-", "7", "🐈", " ", "ab")),
]


def trained(kind):
    backend = Tokenizer(models.BPE())
    if kind == "byte level":
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Sequence(
            [
                pre_tokenizers.Split(Regex(QWEN_SPLIT), "isolated"),
                pre_tokenizers.ByteLevel(False, use_regex=False),
            ]
        )
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=["<s>", "<|im_end|>"], max_token_length=12, show_progress=False
    )
    backend.train_from_iterator(
        [text[at : at + 200] for text in TEXTS for at in range(0, 6000, 200)], trainer
    )
    template = processors.TemplateProcessing(
        "<s> $A <|im_end|>", special_tokens=[("<s>", 0), ("<|im_end|>", 1)]
    )
    backend.post_processor = processors.Sequence([processors.ByteLevel(trim_offsets=True), template])
    return backend


@pytest.mark.parametrize("kind", ["byte level", "a space first", SMOL])
def test_slices_give_the_ids_of_the_whole(kind):
    backend = Tokenizer.from_file(hf_hub_download(SMOL, "tokenizer.json")) if kind == SMOL else trained(kind)
    tokenizer = ours.Tokenizer(backend)
    for number, text in enumerate(TEXTS):
        adds = bool(number % 2)
        is_same = (
            tokenizer.encode(text, add_special_tokens=adds)
            == backend.encode(text, add_special_tokens=adds).ids
        )
        assert is_same, number


def test_the_tokenizer_never_gets_more_than_a_slice_and_each_part_about_once():
    backend, sizes = trained("byte level"), []

    class Watched:
        def __getattr__(self, name):
            return getattr(backend, name)

        def encode_batch(self, texts, **options):
            sizes.extend(map(len, texts))
            return backend.encode_batch(texts, **options)

        encode_batch_fast = encode_batch

    assert ours.Tokenizer(Watched()).encode("-" * 200_000, add_special_tokens=False)
    assert max(sizes) == SLICE_CHARS and 200_000 < sum(sizes) < 220_000
