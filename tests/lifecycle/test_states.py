import pytest

from ninelives.errors import InvariantError
from ninelives.lifecycle.states import Move, State, after

LIVE = ("preparing", "queued", "running")
LEGAL = {
    ("preparing", "submit"): "queued",
    ("preparing", "replay_end"): "finished",
    ("queued", "admit"): "running",
    ("queued", "recall"): "queued",
    ("running", "advance"): "running",
    ("running", "recall"): "queued",
    ("running", "finish"): "finished",
    **{(state, "cancel"): "cancelled" for state in LIVE},
    **{(state, "fail"): "failed" for state in LIVE},
}


@pytest.mark.parametrize("state", LIVE)
def test_a_live_request_makes_the_legal_moves_and_no_others(state):
    for move in Move:
        if (state, move) in LEGAL:
            assert after(State(state), move) == LEGAL[state, move]
        else:
            with pytest.raises(InvariantError, match=f"a {state} request cannot {move}"):
                after(State(state), move)


def test_an_ended_request_ignores_whatever_comes_late():
    ended = set(State) - set(LIVE)
    assert ended == {"finished", "cancelled", "failed"}
    assert all(after(state, move) is state for state in ended for move in Move)
