"""A format that no checkpoint has. Its int4 codes are packed along the outputs, and its scales are fp32."""

from functools import partial

from ninelives.specs.quantisation import QuantSpec
from ninelives.weights.format import CheckpointFormat
from ninelives.weights.quantised import INT4_PER_WORD, Quantised, pack_int4, read_int4


class MadeUp(CheckpointFormat):
    title = "made-up"

    def read_config(self, config):
        group_size = config["group"]
        return QuantSpec(
            method="made_up", pack_factor=INT4_PER_WORD, group_size=group_size, ignored=("lm_head",)
        )

    def forecast(self, projection):
        words, scales = _shapes(projection)
        yield projection.codes("nibbles", words, "int32", "int4")
        yield projection.scales("steps", scales, "float32", "int4")

    def is_stored_in(self, checkpoint, module):
        return checkpoint.has(f"{module}.nibbles")

    def take(self, checkpoint, projection):
        name, (words, scales) = projection.name, _shapes(projection)
        nibbles = checkpoint.take(f"{name}.nibbles", *words, dtypes=["int32"])
        shape = (projection.in_features // INT4_PER_WORD, projection.out_features)
        return Quantised(
            name=name,
            code_type="int4",
            codes=nibbles.computed(shape, "int32", partial(_repacked, nibbles)),
            scales=checkpoint.take(f"{name}.steps", *scales).transposed(),
            group_size=projection.group_size,
        )


def _shapes(projection):
    words = (projection.in_features, -(-projection.out_features // INT4_PER_WORD))
    return words, (projection.out_features, projection.num_groups)


def _repacked(nibbles, words, outputs):
    inputs = range(INT4_PER_WORD * words.start, INT4_PER_WORD * words.stop)
    return pack_int4(read_int4(nibbles, inputs, outputs))


FORMAT = MadeUp()
