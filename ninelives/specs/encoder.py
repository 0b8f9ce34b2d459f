"""The bounds on what a worker holds of pictures: finished encodings, and spans that are being encoded."""

from ninelives.specs.model import ModelSpec

ENCODER_CACHE_TOKENS = 16384  # of finished encodings, unless one span may be longer
LANE_RATIO = 4  # between the longest spans of one lane and of the next


def cache_tokens(model: ModelSpec) -> int:
    return max(ENCODER_CACHE_TOKENS, model.vision.max_span_tokens) if model.vision else 0


def lane_of(length: int) -> int:
    """Spans of like length share a lane, which encodes one at a time. It is named for its longest."""
    lane = 1
    while lane < length:
        lane *= LANE_RATIO
    return lane


def lane_tokens(longest: int) -> int:
    """The most that all the lanes hold together, if no span is longer than this."""
    return longest + (lane_of(longest) - 1) // (LANE_RATIO - 1)


def whole_span_tokens(model: ModelSpec) -> int:
    """The longest span that no chunk may end inside, or 0 if a chunk may end anywhere."""
    return model.vision.max_span_tokens if model.vision and model.vision.is_bidirectional else 0
