"""Integer division and rounding, for sizes in pages, tiles and words."""


def cdiv(size: int, block: int) -> int:
    """Return how many blocks hold `size`."""
    return -(-size // block)


def round_up(size: int, block: int) -> int:
    return cdiv(size, block) * block
