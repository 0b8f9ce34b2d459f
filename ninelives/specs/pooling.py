"""How a pooling model turns an input's hidden states into an embedding or a score."""

from typing import Literal

import msgspec

PoolingTask = Literal["embed", "score"]
PoolingMethod = Literal["cls", "mean", "last"]


class Dense(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A layer of the head, which follows the pooling."""

    name: str  # of its module in the checkpoint
    in_features: int
    out_features: int
    has_bias: bool = True
    has_tanh: bool = False
    folder: str = ""  # within the model's, if it has a weights file of its own


class PoolingSpec(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """This is part of the fingerprint. Defaults are omitted, so that a new field does not change that."""

    # For the worker
    task: PoolingTask
    method: PoolingMethod
    head: tuple[Dense, ...] = ()
    # A reranker with no head scores by the logit of the last of these, less that of the one before.
    label_tokens: tuple[int | str, ...] = ()  # they are all ids once the tokenizer has been loaded

    # For the host
    use_activation: bool = True  # by default. An embedding's activation is to be scaled to unit length.
    has_sigmoid: bool = True  # a score's activation; otherwise that is the identity
    dimensions: int | None = None  # of an embedding, by default
    matryoshka_dimensions: tuple[int, ...] = ()  # the only ones that may be asked for, if the model lists any
    max_length: int | None = None  # the default of --max-model-len
    lower_case: bool = False
    uses_template: bool = False  # a text to embed is a user's message in the chat template
    adds_generation_prompt: bool = False  # under a template
    prompts: tuple[tuple[str, str], ...] = ()  # by name
    default_prompt: str = ""
    includes_prompt: bool = True  # in the pooling; a model that would leave it out takes none

    @property
    def folders(self) -> list[str]:
        """The subfolders of the model that hold weights of the head."""
        return [dense.folder for dense in self.head if dense.folder]

    def width(self, hidden_size: int) -> int:
        """Return how many values the worker gives for one input."""
        return self.head[-1].out_features if self.head else 1 if self.label_tokens else hidden_size
