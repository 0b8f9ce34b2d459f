"""Tiny embedding models and rerankers, as transformers and sentence-transformers save them."""

import json
import random
import shutil
import string

import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support.tiny import END_OF_TEXT, write_tiny

MAX_LENGTH = 96
WORDS = (
    "the", "cat", "sat", "upon", "a", "time", "and", "Once", "Hello", "of", "nine", "lives", "is", "to",
    "Zebra", "quick", "42", "naïve",
)  # fmt: skip
PROMPTS = {"query": "the query is: ", "document": ""}
RERANKER_OVERRIDES = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": ["n", "y"],
    "is_original_qwen3_reranker": True,
}
PAIR_TEMPLATE = (
    "<|im_start|>{% for one in messages %}{{ one.role }}: {{ one.content }}\n{% endfor %}"
    "<|im_end|><|im_start|>assistant:"
)


def texts(count, most_words=12, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(1, most_words))) for _ in range(count)]


def write_encoder(folder, architecture="XLMRobertaModel", **overrides):
    """With no files of sentence-transformers."""
    letters = [*string.ascii_letters, *string.digits, ":", "ï"]
    if is_bert := architecture.startswith("Bert"):
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS[:6], *letters]
        pieces = dict.fromkeys([*pieces, *(f"##{one}" for one in letters)])
        tokenizer = transformers.BertTokenizer(vocab={one: at for at, one in enumerate(pieces)})
    else:
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *(f"▁{one}" for one in WORDS[:9]), *letters, "<mask>"]
        tokenizer = transformers.XLMRobertaTokenizer(vocab=[(one, -1.0) for one in pieces])
    tokenizer.model_max_length = MAX_LENGTH
    tokenizer.save_pretrained(folder)
    kind = getattr(transformers, architecture)
    sizes = {"hidden_size": 72, "intermediate_size": 107, "num_hidden_layers": 2, "num_attention_heads": 3}
    sizes |= {"max_position_embeddings": 130, "type_vocab_size": 2 if is_bert else 1, "num_labels": 1}
    model = kind(kind.config_class(vocab_size=len(tokenizer), **sizes | overrides))
    _draw_weights(model).save_pretrained(folder)
    return folder


def write_embedder(folder, architecture="XLMRobertaModel", pooling="cls", *, dense=False, normalize=True):
    """In the layout that sentence-transformers writes today."""
    stack = [
        modules.Transformer(str(write_encoder(folder / "bare", architecture))),
        modules.Pooling(72, pooling),
    ]
    if dense:
        stack += [_draw_weights(modules.Dense(72, 40)), _draw_weights(modules.Dense(40, 24, False, None))]
    stack += [modules.Normalize()] * normalize
    SentenceTransformer(modules=stack, prompts=PROMPTS, device="cpu").save(
        str(folder), create_model_card=False
    )
    shutil.rmtree(folder / "bare")
    return folder


def write_qwen3_embedder(folder):
    """As Qwen publishes them: no head, no prefix, an end-of-text token after a text, and the old layout."""
    write_tiny(folder, "qwen3", tie_word_embeddings=False)
    tensors = load_file(folder / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(
        {name.removeprefix("model."): one for name, one in tensors.items()}, folder / "model.safetensors"
    )
    text, end = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "end", "type_id": 0}}
    edit_json(
        folder / "tokenizer.json",
        post_processor={
            "type": "TemplateProcessing",
            "single": [text, end],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}, end],
            "special_tokens": {"end": {"id": "end", "ids": [END_OF_TEXT], "tokens": ["<|endoftext|>"]}},
        },
    )
    kinds = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    listed = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (kind, path) in enumerate(kinds.items())
    ]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    pooling = {
        "word_embedding_dimension": 72,
        "pooling_mode_mean_tokens": False,
        "pooling_mode_lasttoken": True,
    }
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))
    (folder / "config_sentence_transformers.json").write_text(json.dumps({"prompts": PROMPTS}))
    return folder


def write_qwen3_reranker(folder, *, is_converted=False):
    """The original is a language model. The converted one has the difference of two rows of its head."""
    write_tiny(folder, "qwen3", tie_word_embeddings=False, pad_token_id=END_OF_TEXT)
    edit_json(folder / "tokenizer_config.json", chat_template=PAIR_TEMPLATE)
    if is_converted:
        tensors, (no, yes) = load_file(folder / "model.safetensors"), label_ids(folder)
        head = tensors.pop("lm_head.weight")
        save_file(tensors | {"score.weight": (head[yes] - head[no])[None]}, folder / "model.safetensors")
        edit_json(
            folder / "config.json", architectures=["Qwen3ForSequenceClassification"], id2label={"0": "a"}
        )
    return folder


def label_ids(folder):
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    return [vocabulary[one] for one in RERANKER_OVERRIDES["classifier_from_token"]]


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def _draw_weights(model):
    """transformers' own are so small that a wrong position or token type would hardly show."""
    generator = torch.Generator().manual_seed(0)
    for name, values in model.named_parameters():
        noise = torch.randn(values.shape, generator=generator)
        scaled = 1.5 * noise / values.shape[1] ** 0.5 if values.ndim == 2 else 0.2 * noise
        values.data = scaled + name.endswith("LayerNorm.weight")
    return model
