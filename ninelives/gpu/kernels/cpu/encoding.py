"""How work is written down for the native code.

An instruction is a row of 64-bit words: the operation, its number of tasks, then the arguments that its
kernel unpacks. Activations are fp32 rows whose stride leaves room for whole vectors past their width, so
a kernel may read and write there, and must let nothing that it reads there reach a result.
"""

from ninelives.specs.model import Dtype

ENTRY = "ninelives_run"
INSTRUCTION_WORDS = 16

MATMUL, PACK, LOOKUP, RMS_NORM, ROPE, TAKE, FINITE, STORE_KV, ATTEND, SAMPLE, SCORE = range(11)

FLOAT32, BFLOAT16, FLOAT16 = range(3)
KINDS: dict[Dtype, int] = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16}

SLACK = 32  # elements that a kernel may overrun; two of the widest vectors
ROWS_PER_TASK = 8  # in the kernels that treat each row by itself
GROUP_WORDS = 4  # of attention: first row, first position, tokens, address of the page table
DRAW_WORDS, DRAW_REALS = 12, 6


def padded(count: int) -> int:
    """The stride for rows of `count` values: an odd number of cache lines, so rows share no cache set."""
    return (count + SLACK - 1) // SLACK * SLACK + SLACK // 2
