"""The tensors of Gemma 4's vision tower, which are counted and not loaded."""

from collections.abc import Iterator

import msgspec


class Vision(msgspec.Struct, frozen=True, kw_only=True):
    """The fields are named as in `vision_config`."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    patch_size: int
    position_embedding_size: int
    standardize: bool


def tower_shapes(vision: Vision, text_width: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    root, width, inner, dim = (
        "model.vision_tower",
        vision.hidden_size,
        vision.intermediate_size,
        vision.head_dim,
    )
    q, kv = vision.num_attention_heads * dim, vision.num_key_value_heads * dim
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj.linear": (q, width),
        "self_attn.k_proj.linear": (kv, width),
        "self_attn.v_proj.linear": (kv, width),
        "self_attn.o_proj.linear": (width, q),
        "self_attn.q_norm": (dim,),
        "self_attn.k_norm": (dim,),
        "post_attention_layernorm": (width,),
        "pre_feedforward_layernorm": (width,),
        "mlp.gate_proj.linear": (inner, width),
        "mlp.up_proj.linear": (inner, width),
        "mlp.down_proj.linear": (width, inner),
        "post_feedforward_layernorm": (width,),
    }
    yield f"{root}.patch_embedder.input_proj.weight", (width, 3 * vision.patch_size**2)
    yield f"{root}.patch_embedder.position_embedding_table", (2, vision.position_embedding_size, width)
    for index in range(vision.num_hidden_layers):
        yield from ((f"{root}.encoder.layers.{index}.{name}.weight", shape) for name, shape in layer.items())
    if vision.standardize:
        yield from ((f"{root}.std_{part}", (width,)) for part in ("bias", "scale"))
    yield "model.embed_vision.embedding_projection.weight", (text_width, width)
