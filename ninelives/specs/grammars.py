"""What grammars may cost a worker."""

MAX_MASK_S = 0.25  # of CPU time for one token's mask
MAX_GRAMMAR_BYTES = 256 << 20  # for all the matchers of one worker
