"""Reads the configurations of BERT, RoBERTa and XLM-RoBERTa."""

from functools import partial

from ninelives.errors import StartupError
from ninelives.models.bert.layout import BertLayout, Extras
from ninelives.models.registry import Config, Family, Fields

_IS_EXACT = {"gelu": True, "gelu_python": True, "gelu_new": False, "gelu_pytorch_tanh": False}
_KEYS = (
    "layer_norm_eps", "type_vocab_size", "position_embedding_type", "is_decoder", "is_causal",
    "attention_probs_dropout_prob", "hidden_dropout_prob", "output_past", "directionality", "pooler_fc_size",
    "pooler_num_attention_heads", "pooler_num_fc_layers", "pooler_size_per_head", "pooler_type",
)  # fmt: skip


def _shared_keys(whole: Config, config: Config) -> Config:
    """An encoder has no rope, and its own kind of norm and MLP."""
    if (activation := config["hidden_act"]) not in _IS_EXACT:
        raise StartupError(f"An encoder's activation must be {' or '.join(_IS_EXACT)}, and not {activation}.")
    if (kind := config.get("position_embedding_type") or "absolute") != "absolute":
        raise StartupError(f"An encoder's position_embedding_type must be absolute, and not {kind}.")
    for key in ("is_decoder", "is_causal", "quantization_config"):
        if config.get(key):
            raise StartupError(f"config.json sets {key}, which is not supported for an encoder.")
    return {
        "num_key_value_heads": config["num_attention_heads"],
        "rms_norm_eps": config["layer_norm_eps"],
        "rope_parameters": {"rope_type": "default", "rope_theta": 1.0},
        "hidden_act": "gelu_pytorch_tanh",
        "is_gelu_exact": _IS_EXACT[activation],
    }


def read_encoder(config: Config, *, is_roberta: bool, has_classifier: bool) -> Fields:
    hidden, positions = config["hidden_size"], config["max_position_embeddings"]
    extras = Extras(
        positions=positions,
        token_types=config["type_vocab_size"],
        pad_token=config["pad_token_id"] if is_roberta else None,
        is_gelu_exact=config["is_gelu_exact"],
    )
    first, last = (
        ("classifier.dense", "classifier.out_proj") if is_roberta else ("pooler.dense", "classifier")
    )
    head = [
        {"name": first, "in_features": hidden, "out_features": hidden, "has_tanh": True},
        {"name": last, "in_features": hidden, "out_features": 1},
    ]
    pooling = {"task": "score", "head": head} if has_classifier else {"task": "embed"}
    return {
        "is_encoder": True,
        "max_length": positions - (config["pad_token_id"] + 1 if is_roberta else 0),
        "tie_embeddings": False,
        "pooling": pooling | {"method": "cls"},
        "extras": extras,
    }


FAMILY = Family(
    {
        stem + ending: partial(read_encoder, is_roberta=stem != "Bert", has_classifier=ending != "Model")
        for stem in ("Bert", "Roberta", "XLMRoberta")
        for ending in ("Model", "ForSequenceClassification")
    },
    BertLayout,
    _KEYS,
    _shared_keys,
)
