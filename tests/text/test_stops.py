from hypothesis import given, settings
from hypothesis import strategies as st

from ninelives.text.stops import StopScanner


def cut_by_definition(text, stops, keep_match, armed_from):
    for end in range(armed_from + 1, len(text) + 1):
        if matches := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(matches, key=len)
            return text[: end if keep_match else end - len(stop)], stop
    return text, None


@settings(max_examples=500)
@given(
    pieces=st.lists(st.text("ab🙂", max_size=4), max_size=10),
    stops=st.sets(st.text("ab🙂", min_size=1, max_size=5), max_size=4),
    keep_match=st.booleans(),
    unarmed=st.integers(0, 3),
)
def test_any_split_stops_at_the_first_match_and_holds_back_no_more_than_it_must(
    pieces, stops, keep_match, unarmed
):
    scanner, seen, sent, stop = StopScanner(sorted(stops), keep_match=keep_match), "", "", None
    for count, piece in enumerate(pieces):
        text, stop = scanner.push(piece, armed=count >= unarmed)
        seen, sent = seen + piece, sent + text
        if stop:
            break
        assert seen.startswith(sent)
        assert sent == seen or any(one.startswith(seen[len(sent) :]) for one in stops)
    expected = cut_by_definition("".join(pieces), stops, keep_match, len("".join(pieces[:unarmed])))
    assert (sent + scanner.flush(), stop) == expected
