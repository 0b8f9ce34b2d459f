"""The tensors of a SmolVLM checkpoint."""

from collections.abc import Iterator

from ninelives.models.llama.layout import LlamaLayout
from ninelives.specs.tensors import Tensor
from ninelives.specs.vision import VisionSpec

TEXT_ROOT, TOWER_ROOT = "model.text_model", "model.vision_model"
CONNECTOR = "model.connector.modality_projection.proj"


class SmolVlmLayout(LlamaLayout):
    root = TEXT_ROOT

    def model(self) -> Iterator[Tensor]:
        yield from super().model()
        if self.spec.vision:
            yield from self._tower(self.spec.vision)

    def _tower(self, vision: VisionSpec) -> Iterator[Tensor]:
        width, heads, patch = vision.hidden_size, vision.num_heads * vision.head_dim, vision.patch_size
        block = {
            "layer_norm1": (width,),
            "layer_norm2": (width,),
            **{f"self_attn.{part}_proj": (heads, width) for part in "qkv"},
            "self_attn.out_proj": (width, heads),
            "mlp.fc1": (vision.mlp_width, width),
            "mlp.fc2": (width, vision.mlp_width),
        }
        yield from self.biased(f"{TOWER_ROOT}.embeddings.patch_embedding", width, 3, patch, patch)
        yield self.matrix(f"{TOWER_ROOT}.embeddings.position_embedding.weight", vision.table_side**2, width)
        for index in range(vision.num_layers):
            for name, shape in block.items():
                yield from self.biased(f"{TOWER_ROOT}.encoder.layers.{index}.{name}", *shape)
        yield from self.biased(f"{TOWER_ROOT}.post_layernorm", width)
        yield self.matrix(f"{CONNECTOR}.weight", self.spec.hidden_size, width * vision.merge_size**2)
