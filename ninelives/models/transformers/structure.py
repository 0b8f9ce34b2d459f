"""What the probe finds out about a model, which is all that the host and the loader need to know of it."""

import functools

import msgspec

from ninelives.specs.model import Activation, Dtype, ModelSpec

ANSWER_MARK = b"\0"  # before the probe's answer, since a library may have printed first


class Refusal(Exception):
    """Why a model cannot be served, as a clause that follows its name."""


class Matrix(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A parameter that the model only multiplies by or looks rows up in. The kernels hold it."""

    name: str  # of its module, as the loader knows it
    parameters: tuple[str, ...]  # several, if they are tied
    out_features: int
    in_features: int
    bias: str = ""  # the parameter that the kernel adds
    is_table: bool = False
    is_head: bool = False
    is_transposed: bool = False  # it is stored as [in_features, out_features]


class Plain(msgspec.Struct, frozen=True):
    """A parameter or a stored buffer that the model's own code computes with."""

    parameters: tuple[str, ...]
    shape: tuple[int, ...]


class Experts(msgspec.Struct, frozen=True, kw_only=True):
    """A module that goes through transformers' experts interface."""

    name: str
    layer: int
    count: int
    hidden: int
    width: int
    has_gate: bool
    is_transposed: bool
    activation: Activation | None  # if the experts kernel can take the module

    @property
    def parts(self) -> dict[str, tuple[int, int]]:
        """The projections of one expert, with their outputs and inputs."""
        inward = ("gate_proj", "up_proj") if self.has_gate else ("up_proj",)
        return dict.fromkeys(inward, (self.width, self.hidden)) | {"down_proj": (self.hidden, self.width)}

    @property
    def parameters(self) -> dict[str, tuple[str, ...]]:
        """The module's stacks of matrices, with the projections that lie in each."""
        *inward, down = self.parts
        first = "gate_up_proj" if self.has_gate else "up_proj"
        return {f"{self.name}.{first}": tuple(inward), f"{self.name}.{down}": (down,)}


class Attention(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One call of transformers' attention interface. Each counts as a layer."""

    module: str
    num_heads: int
    num_kv_heads: int
    head_dim: int  # the wider of a key and a value; the other is padded with zeros
    window: int = 0
    soft_cap: float = 0.0
    has_sinks: bool = False
    source: int | None = None  # the earlier call whose keys and values it is given


class Structure(msgspec.Struct, frozen=True, kw_only=True):
    architecture: str
    config: str  # config.json, which the worker builds the model from
    stored_dtype: Dtype
    vocab_size: int
    hidden_size: int
    max_length: int
    has_long_rope: bool  # which is why `max_length` is less than config.json says
    trunk: str  # the module that gives the final hidden states
    attention: tuple[Attention, ...]
    matrices: tuple[Matrix, ...]
    experts: tuple[Experts, ...]
    plain: tuple[Plain, ...]
    unused: tuple[Plain, ...]  # by text, such as a vision tower

    @classmethod
    def of(cls, spec: ModelSpec) -> "Structure":
        return _decoded(spec.extras)


@functools.lru_cache(maxsize=4)
def _decoded(extras: str) -> Structure:
    return msgspec.json.decode(extras, type=Structure)


def shape_in(spec: ModelSpec, matrix: Matrix) -> tuple[int, int]:
    """A matrix's outputs and inputs. The vocabulary's follow the spec, which the self-check narrows."""
    is_vocabulary = matrix.is_head or matrix.is_table
    if is_vocabulary and matrix.out_features == Structure.of(spec).vocab_size:
        return spec.vocab_size, spec.hidden_size if matrix.is_head and matrix.is_table else matrix.in_features
    return matrix.out_features, matrix.in_features
