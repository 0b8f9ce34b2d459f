import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ninelives import InvalidRequest
from ninelives.http.body import MAX_DEPTH, JsonLimits

TEXT = st.text('\\"[]{},:é', max_size=8)
VALUES = st.recursive(TEXT | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


def depth_of(value):
    children = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth_of, children), default=0) if isinstance(value, list | dict) else 0


@given(value=VALUES, size=st.integers(1, 9))
def test_nesting_is_counted_exactly_whatever_the_strings_hold_and_wherever_the_body_is_cut(value, size):
    def feed(depth):
        wrapping, check = depth - depth_of(value), JsonLimits()
        data = json.dumps(value).encode()
        check.feed(b"[" * wrapping)
        for start in range(0, len(data), size):
            check.feed(data[start : start + size])

    feed(MAX_DEPTH)
    with pytest.raises(InvalidRequest, match="nesting"):
        feed(MAX_DEPTH + 1)
