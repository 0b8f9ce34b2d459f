"""How work is written down for the native code.

An instruction is a row of 64-bit words: the operation, its number of tasks, then the arguments that its
kernel unpacks. Activations are fp32 rows whose stride leaves room for whole vectors past their width, so
a kernel may read and write there, and must let nothing that it reads there reach a result. Token
ids are rows of one value, which fp32 holds exactly.
"""

import struct

ENTRY = "ninelives_run"
INSTRUCTION_WORDS = 24

MATMUL, PACK, LOOKUP, RMS_NORM, ROPE, TAKE, FINITE, STORE_KV, ATTEND, SAMPLE, SCORE = range(11)
HEAD_NORM, GATE, COLUMNS, CONVOLVE, DELTA, ROUTE, GROUP, COMBINE, NARROW, PUT, QUANTISE = range(11, 22)
GATHER, IDS, PREPARE, ACCEPT, APPEND_DRAFTS, MATCH_NGRAMS, KEEP_DRAFTS = range(32, 39)
WRITE_CHECKSUMS, READ_LABELS, HASH, ACTIVATE, SCALE, SOFT_CAP = range(39, 45)
ENCODER_STORE, ENCODER_ATTEND, LAYER_NORM, GELU, CLAMP, MEAN_ROWS = range(22, 28)
PACK_INT16, QUANTISE_ROWS = range(28, 30)
LORA_SHRINK, LORA_EXPAND = range(60, 62)

# A kernel finds a `ForwardBatch` through a table of words: these sizes, then these arrays' addresses.
NUM_ROWS, NUM_TOKENS, NUM_PICKS, LONGEST, MAX_DRAFTS, LOG_WIDTH, TABLE_WIDTH, MASK_WIDTH = range(8)
LOGS, LENGTHS, COMPUTED, PAGE_TABLE, WINDOW_TABLE = range(8, 13)
INT_SETTINGS, FLOAT_SETTINGS, TOKEN_COUNTS, BIAS = range(13, 17)
SEATS, QUERY_STARTS, PLANNED_COUNTS, DRAFTS, PLANNED_STARTS, REACHES, SLOTS, FIRST_PICKS = range(17, 25)
TOKEN_ROWS, SAVES, PICKS, MASK_ROWS, LOGPROBS = range(25, 30)
STARTS, FAULTS, NUM_SAMPLED, MATCHES, GUESSES, SAMPLED = range(30, 36)
MASKS, COUNTS, TOKENS, POSITIONS, SAVE_SLOTS, PICK_SEATS, PICK_POSITIONS, LAST_TOKENS = range(36, 44)

# PAIRS is bf16 with two inputs in each 32 bits, on both sides of a product. They count as one.
# INT16 is bf16 that was rounded for an integer product. It and INT8 have a scale for each output, which is
# applied to the sum. The kinds before them have no scale.
FLOAT32, BFLOAT16, FLOAT16, PAIRS, INT16, INT8, FP8, GROUPED_INT8, INT4, NVFP4, MXFP4 = range(11)
KINDS: dict[str, int] = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16, "float8_e4m3fn": FP8}
# Codes of e4m3 and e2m1 are read as fp16, which leaves them too small by these. Their scales make up for it.
FP8_GAIN, FP4_GAIN = 1 << 8, 1 << 14

SILU, GELU_TANH, SWIGLU_OAI = range(3)
ACTIVATIONS: dict[str, int] = {"silu": SILU, "gelu_tanh": GELU_TANH, "swiglu_oai": SWIGLU_OAI}
SOFTMAX, SIGMOID = range(2)
SCORINGS: dict[str, int] = {"softmax": SOFTMAX, "sigmoid": SIGMOID}

SLACK = 32  # elements that a kernel may overrun; two of the widest vectors
ROWS_PER_TASK = 8  # in the kernels that treat each row by itself
TILE_TOKENS = 24  # of one row, in a task of attention; whole tiles for any number of query heads
STORED_TOKENS = 64  # of one KV head, in a task that stores an encoder's keys and values
ENCODER_QUERIES = 256  # of one head and sequence, in a task of an encoder's attention
ENCODER_KEYS = 96  # that those queries take at a time; whole tiles on every CPU
# A matrix: its first block's weights, the step between blocks, its kind, in_features and group size, its
# first scales, its inputs' groups and its bias, or 0, the bits of its global scale, then the block of its
# quantised inputs, or 0.
MATRIX_WORDS = 10
INPUT_HEADER_BYTES = 8  # before each block of quantised inputs
MOST_STREAMS = 3  # blocks of outputs in one task of a lone row
BLOCK_WORDS = 3  # of the experts' schedule: first row, end row, expert
LORA_SLOT_WORDS = 3  # the addresses of a slot's A and B, and the height of its A; its parts follow
LORA_PART_WORDS = 3  # of a slot's part: its first row in the stacked A, its rank, the bits of its scale
LORA_CHUNK_COLUMNS = 1024  # of a part's result, in one task
LORA_CHUNK_WORDS = 5  # a part, where it starts in B and in the result, then its first and its end column
WIDENED_INPUTS = 128  # of a quantised block of outputs, at a time
CHANNELS_PER_TASK = 512  # of the convolution
HASHED_BYTES = 1 << 18  # of a slot, in one task
HASH_LANES = 1024  # of 32 bits, into which a task folds them
DELTA_TOKENS = 32  # that pass over a strip of state together


def padded(count: int) -> int:
    """The stride for rows of `count` values: an odd number of cache lines, so rows share no cache set."""
    return (count + SLACK - 1) // SLACK * SLACK + SLACK // 2


def row_tasks(rows: int) -> int:
    return -(-rows // ROWS_PER_TASK)


def bits_of_kind(kind: int) -> int:
    if kind >= INT8:
        return 4 if kind >= INT4 else 8
    return 16 if BFLOAT16 <= kind <= FLOAT16 or kind == INT16 else 32


def float_bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")
