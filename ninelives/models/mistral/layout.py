"""The tensors of Mistral checkpoints."""

import msgspec

from ninelives.models.llama.layout import LlamaLayout
from ninelives.specs.model import ModelSpec, Size
from ninelives.specs.sharding import Share

# The decoder and the head beside a vision tower: as they are published, and as transformers names them.
NESTED_NAMES = (("language_model.model", "language_model.lm_head"), ("model.language_model", "lm_head"))
_SKIPPED = ("vision_tower.", "multi_modal_projector.")


class Extras(msgspec.Struct, frozen=True, kw_only=True):
    is_nested: bool = False
    may_tie: bool = False  # the head is the embedding, unless the checkpoint has one
    # Queries are scaled by 1 + beta · log(1 + position // period).
    beta: float = 0.0
    period: Size = 1


class MistralLayout(LlamaLayout):
    def __init__(self, spec: ModelSpec, share: Share) -> None:
        super().__init__(spec, share)
        if spec.read_extras(Extras).is_nested:
            self.root, self.head = NESTED_NAMES[0]

    @staticmethod
    def name_in_transformers(module: str) -> str:
        for published, renamed in zip(*NESTED_NAMES, strict=True):
            if module.startswith(published):
                return renamed + module.removeprefix(published)
        return module

    @staticmethod
    def is_skipped(spec: ModelSpec, name: str) -> bool:
        is_tower = name.removeprefix("model.").startswith(_SKIPPED)
        return is_tower or LlamaLayout.is_skipped(spec, name.removeprefix("language_model."))
