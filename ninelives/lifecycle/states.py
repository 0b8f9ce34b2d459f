"""A request's states, and every legal move between them.

    PREPARING -> QUEUED <-> RUNNING -> FINISHED | CANCELLED | FAILED

A request that is replayed from a record may finish while it is PREPARING.

QUEUED means that the request holds no lease, and RUNNING that it does. Prefill and decode are not states.
A request ends exactly once: an ended request ignores whatever comes late. Any other move that the table
lacks is a bug, and fails that one request.
"""

from enum import StrEnum, auto

from ninelives.errors import InvariantError


class State(StrEnum):
    PREPARING = auto()
    QUEUED = auto()
    RUNNING = auto()
    FINISHED = auto()
    CANCELLED = auto()
    FAILED = auto()


class Move(StrEnum):
    SUBMIT = auto()
    ADMIT = auto()
    ADVANCE = auto()
    RECALL = auto()
    FINISH = auto()
    REPLAY_END = auto()
    CANCEL = auto()
    FAIL = auto()


ENDED = frozenset({State.FINISHED, State.CANCELLED, State.FAILED})

_EXITS = {Move.CANCEL: State.CANCELLED, Move.FAIL: State.FAILED}

TRANSITIONS: dict[State, dict[Move, State]] = {
    State.PREPARING: {Move.SUBMIT: State.QUEUED, Move.REPLAY_END: State.FINISHED, **_EXITS},
    State.QUEUED: {Move.ADMIT: State.RUNNING, Move.RECALL: State.QUEUED, **_EXITS},
    State.RUNNING: {
        Move.ADVANCE: State.RUNNING,
        Move.RECALL: State.QUEUED,
        Move.FINISH: State.FINISHED,
        **_EXITS,
    },
    **{state: dict.fromkeys(Move, state) for state in ENDED},
}


def after(state: State, move: Move) -> State:
    try:
        return TRANSITIONS[state][move]
    except KeyError:
        raise InvariantError(f"a {state} request cannot {move}") from None
