"""`python -m ninelives.models.transformers.probe HOST_PID`: from config.json to a structure, or a refusal.

It needs no weights, so it runs before any are downloaded. It also tries the model's last position, and
refuses what the worker's short comparison would not show.
"""

import functools
import sys
from typing import Any

import msgspec
import torch
from torch import Tensor
from transformers.cache_utils import DummyLayer, DynamicLayer, DynamicSlidingWindowLayer

from ninelives.actors.child import die_with
from ninelives.models.transformers import skeleton
from ninelives.models.transformers.inventory import Inventory
from ninelives.models.transformers.structure import ANSWER_MARK, Attention, Refusal, Structure
from ninelives.models.transformers.tracing import AttentionCall, ForgetfulCache, MaskFunction, Pass, Tracer
from ninelives.specs.limits import MAX_HEAD_DIM
from ninelives.specs.model import DTYPE_BYTES

DEFAULT_MAX_LENGTH = 2048  # for a config.json that gives none
_TOKENS = (3, 4, 5, 6, 7)
_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions", "seq_length")
_READ_OPTIONS = ("scaling", "softcap", *skeleton.SINK_KEYS)
# The mask says the same as the first two. The rest pass through the model on their way to nothing.
_IDLE_OPTIONS = ("is_causal", "sliding_window", "position_ids", "use_cache", "return_dict", "logits_to_keep")
_NO_INTERFACE = "its code in transformers does not use the attention interface"


def answer(config: str) -> bytes:
    """A structure, or the reason for a refusal."""
    try:
        return msgspec.json.encode(probe(config))
    except Refusal as refusal:
        return msgspec.json.encode(str(refusal))
    except Exception as error:
        return msgspec.json.encode(f"transformers cannot run it ({skeleton.describe_error(error)})")


def probe(text: str) -> Structure:
    config = skeleton.read_config(text)
    language = config.get_text_config(decoder=True)
    stored_dtype = str(config.dtype or language.dtype or "float32").removeprefix("torch.")
    if stored_dtype not in DTYPE_BYTES:
        raise Refusal(f"its dtype is {stored_dtype}, and not {' or '.join(DTYPE_BYTES)}")
    model = skeleton.build(config, torch.float32)
    if len(config.sub_configs) < 2 and not model._can_set_attn_implementation():  # a tower need not
        raise Refusal(_NO_INTERFACE)
    max_length, has_long_rope = _max_length(language)
    tracer = Tracer(model)
    tokens = torch.tensor([_TOKENS[:max_length]])
    first, trunk = _first_pass(tracer, tokens)
    modules = {module: name for name, module in tracer.model.named_modules()}
    attention = tuple(
        _read_attention(modules[call.module], call, first.attention[:index], max_length)
        for index, call in enumerate(first.attention)
    )
    _check_independence(tracer, first, tokens, max_length)
    inventory = Inventory(tracer, first)
    return Structure(
        architecture=type(tracer.model).__name__,
        config=text,
        stored_dtype=stored_dtype,
        vocab_size=inventory.vocab_size,
        hidden_size=inventory.hidden_size,
        max_length=max_length,
        has_long_rope=has_long_rope,
        trunk=trunk,
        attention=attention,
        matrices=inventory.matrices,
        experts=inventory.experts,
        plain=inventory.plain,
        unused=inventory.unused,
    )


def _max_length(config: Any) -> tuple[int, bool]:
    """LongRoPE turns all of a sequence otherwise once it is long, which cached keys cannot follow."""
    length = next(filter(None, (getattr(config, key, None) for key in _LENGTH_KEYS)), DEFAULT_MAX_LENGTH)
    if length < 2:
        raise Refusal(f"config.json gives it a context of {length} tokens")
    rope = getattr(config, "rope_parameters", None) or {}
    for own in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        original = own.get("original_max_position_embeddings") or length
        if own.get("rope_type") == "longrope" and original < length:
            return original, True
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        length = max(length, int(rope["factor"] * rope.get("original_max_position_embeddings", 0)))
    return length, False


def _first_pass(tracer: Tracer, tokens: Tensor) -> tuple[Pass, str]:
    """Run a prompt as transformers would. Return also the outermost module that gives hidden states."""
    model, trunks = tracer.model, list[str]()
    cache = ForgetfulCache(model.config)
    if any(type(one) not in (DynamicLayer, DynamicSlidingWindowLayer, DummyLayer) for one in cache.layers):
        raise Refusal("it has layers that remember more than keys and values")

    def note(name: str, output: object) -> None:
        if getattr(output, "last_hidden_state", None) is not None and not hasattr(output, "logits"):
            trunks.append(name)

    hooks = [
        module.register_forward_hook(lambda _, __, output, name=name: note(name, output))
        for name, module in model.named_modules()
    ]
    first = tracer.run(skeleton.MASKED, input_ids=tokens, cache=cache, use_cache=True)
    for hook in hooks:
        hook.remove()
    if not first.attention:
        raise Refusal(_NO_INTERFACE)
    if not trunks:
        raise Refusal("no module of it gives the final hidden states")
    return first, trunks[-1]


def _read_attention(
    module: str, call: AttentionCall, earlier: list[AttentionCall], max_length: int
) -> Attention:
    options = call.options
    for key, value in options.items():
        is_set = isinstance(value, Tensor) or bool(value)
        if is_set and key not in (*_READ_OPTIONS, *_IDLE_OPTIONS) and not key.startswith("output_"):
            raise Refusal(f"its attention takes {key}, which no kernel does")
    sinks = [options[key] for key in skeleton.SINK_KEYS if options.get(key) is not None]
    if any(isinstance(options.get(key), Tensor) for key in ("scaling", "softcap")) or any(
        not isinstance(one, torch.nn.Parameter) or one.numel() != call.query.shape[1] for one in sinks
    ):
        raise Refusal("its attention computes its scale, its soft cap or its sinks")
    head_dim = max(call.key.shape[3], call.value.shape[3])
    if head_dim > MAX_HEAD_DIM:
        raise Refusal(f"its heads are {head_dim} wide, and the kernels take up to {MAX_HEAD_DIM}")
    window = _window(call.mask_function, max_length)
    sources = (
        index
        for index, other in enumerate(earlier)
        if other.key is call.key and other.value is call.value and other.mask is call.mask
        if other.query.shape == call.query.shape
    )
    return Attention(
        module=module,
        num_heads=call.query.shape[1],
        num_kv_heads=call.key.shape[1],
        head_dim=head_dim,
        window=window,
        soft_cap=float(options.get("softcap") or 0),
        has_sinks=bool(sinks),
        source=next(sources, None),
    )


@functools.lru_cache(maxsize=4)  # layers share their masks
def _window(allows: MaskFunction | None, length: int) -> int:
    """Read the window off the mask at the last position, and hold it against the mask at others."""
    if allows is None:
        raise Refusal("its attention is not causal, or has a mask or a bias of its own")
    keys, zero = torch.arange(length), torch.tensor(0)

    def row(query: int) -> Tensor:
        try:
            return allows(zero, zero, torch.tensor(query), keys).expand(length)
        except IndexError:
            raise Refusal("its mask depends on the tokens") from None

    if row(0)[1:].any():
        raise Refusal("its attention is bidirectional")
    window = int(row(length - 1).sum())
    for query in {0, 1, window - 1, window, window + 1, length // 2, length - 2, length - 1}:
        if 0 <= query < length and not row(query).equal((keys <= query) & (keys > query - window)):
            raise Refusal("its mask is neither causal nor a sliding window")
    return window % length


def _check_independence(tracer: Tracer, first: Pass, tokens: Tensor, max_length: int) -> None:
    """Outside attention, a token's results may depend on nothing but its id and the position it is given."""
    count = tokens.shape[1]
    expected = first.by_token()
    config = tracer.model.config
    positions = torch.arange(count)[None]

    def run(ids: Tensor, seen: int) -> Tensor:
        inputs = {"input_ids": ids, "position_ids": positions, "cache": ForgetfulCache(config, seen)}
        return tracer.run(skeleton.MASKED, **inputs, use_cache=True).by_token()

    def run_apart(last: int) -> Tensor:
        inputs = {"input_ids": tokens.T, "position_ids": positions.T.clone()}
        inputs["position_ids"][-1] = last
        return tracer.run(skeleton.PAGED, **inputs, use_cache=False).by_token()[:-1]

    if not run(tokens, max_length - count).equal(expected):
        raise Refusal("it counts positions by itself, and does not go by those that it is given")
    if not run(torch.cat([tokens[:, -1:], tokens[:, 1:]], 1), 0)[1:].equal(expected[1:]):
        raise Refusal("it mixes tokens outside attention")
    if not run_apart(count - 1).equal(run_apart(max_length - 1)):
        raise Refusal("its results depend on the longest sequence in the batch")


if __name__ == "__main__":
    die_with(int(sys.argv[1]))
    torch.set_num_threads(1)
    reply = answer(sys.stdin.read())
    sys.stdout.flush()
    sys.stdout.buffer.write(ANSWER_MARK + reply)
