"""A model with no weights whose tokens tell the time, so that a client can see how long each has waited."""

import json
import time
from pathlib import Path

CLOCK_MS = 50_000  # the clock runs round after so long
FIRST_CLOCK_TOKEN = 256
MARK = b"~"  # a clock token is spelled as this and five digits
MAX_LENGTH = 131_072


def clock_token() -> int:
    return FIRST_CLOCK_TOKEN + int(time.monotonic() * 1000) % CLOCK_MS


def age_ms(digits: bytes, seen_at: float) -> float:
    return (seen_at * 1000 - int(digits)) % CLOCK_MS


def write_model(folder: Path) -> str:
    """Serve it with `--load-format dummy`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers  # the worker has no need of it

    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [f"~{ms:05}" for ms in range(CLOCK_MS)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|end|>",
            "chat_template": "{% for message in messages %}{{ message['content'] }}<|end|>{% endfor %}",
        },
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "dtype": "bfloat16",
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
            "max_position_embeddings": MAX_LENGTH,
            "vocab_size": len(pieces) + 1,
            "eos_token_id": len(pieces),
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return str(folder)
