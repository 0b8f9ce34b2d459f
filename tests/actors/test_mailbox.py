import pytest

from ninelives.actors.mailbox import Mailbox
from ninelives.actors.report import describe
from ninelives.errors import InvariantError
from ninelives.messages.workers import Dying, Exited


def test_a_message_posted_by_a_handler_waits_for_it_to_return():
    seen = []

    def handle(message):
        if message.code == 0:
            assert list(mailbox.exchange(Exited(1))) == []
        seen.append(message.code)
        return [Dying(str(message.code))]

    mailbox = Mailbox({Exited: handle})
    assert list(mailbox.exchange(Exited(0))) == [Dying("0"), Dying("1")]
    assert seen == [0, 1]


def test_actors_that_never_come_to_rest_cannot_wedge_the_loop():
    with pytest.raises(InvariantError, match="without coming to rest"):
        list(Mailbox({Exited: lambda message: [message]}).exchange(Exited(0)))


def test_a_foreign_exception_is_described_without_its_message():
    with pytest.raises(KeyError) as raised:
        {}["a user's secret"]
    assert describe(raised.value).startswith("KeyError (test_mailbox.py:")
    assert "secret" not in describe(raised.value)
