"""The SmolLM3 decoder: Llama's, but some layers attend without rotating q and k."""

from ninelives.kernels.batch import ForwardBatch
from ninelives.kernels.interface import T
from ninelives.models.interface import KvLayer
from ninelives.models.llama.forward import Attention, Llama, Mixer
from ninelives.models.loader import Loader
from ninelives.models.smollm3.spec import Extras


class UnrotatedAttention(Attention[T]):
    def __call__(self, x: T, batch: ForwardBatch, cache: KvLayer[T], add: T) -> T:
        qkv = self.qkv(x)
        y = cache.attend(qkv, batch, self.options)
        return self.out(y, add=add)


class SmolLm3(Llama[T]):
    def load_mixer(self, load: Loader[T], layer: str, index: int) -> Mixer[T]:
        rotates = self.spec.read_extras(Extras).no_rope_layers[index]
        attention = Attention if rotates else UnrotatedAttention
        return attention(self.spec.of_layer(index), load, f"{layer}.self_attn", self.rope)


MODEL = SmolLm3
