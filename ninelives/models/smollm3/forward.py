"""The SmolLM3 decoder: Llama's, but some layers attend without rotating q and k."""

from ninelives.kernels.interface import T
from ninelives.models.llama.forward import Attention, Llama, Mixer, Staged
from ninelives.models.loader import Loader
from ninelives.models.smollm3.spec import Extras


class UnrotatedAttention(Attention[T]):
    def __call__(self, x: T, staged: Staged[T], add: T) -> T:
        return self.out(staged.attend(self.index, self.qkv(x)), add=add)


class SmolLm3(Llama[T]):
    def load_mixer(self, load: Loader[T], layer: str, index: int) -> Mixer[T]:
        rotates = self.spec.read_extras(Extras).no_rope_layers[index]
        return (Attention if rotates else UnrotatedAttention)(self.spec, load, f"{layer}.self_attn", index)


MODEL = SmolLm3
