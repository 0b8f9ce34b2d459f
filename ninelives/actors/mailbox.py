"""Serial delivery among actors that share one thread."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping

from ninelives.errors import InvariantError
from ninelives.messages.base import Message

Handler = Callable[[Message], Iterable[Message]]
"""An actor's `handle`: it takes one message and returns the messages that it sends."""

# A message that leads to no other does not count, since ending a whole queue takes one for each request.
MAX_EXCHANGE = 100_000


class Mailbox:
    """Routes messages by type, first in first out, one at a time."""

    def __init__(self, routes: Mapping[type[Message], Handler]) -> None:
        self._routes = routes
        self._queue: deque[Message] = deque()
        self._busy = False
        self.dropped: list[Message] = []  # what was queued when an exchange failed

    def exchange(self, *messages: Message) -> Iterator[Message]:
        """Deliver messages and all that follows from them. Yield those with no route here, as they come.

        A handler's exception ends the exchange and drops what was queued: its supervisor takes over.
        """
        queue, answered = self._queue, 0
        queue.extend(messages)
        if self._busy:
            return
        self._busy = True
        try:
            while answered < MAX_EXCHANGE:
                if not queue:
                    return
                message, waiting = queue.popleft(), len(queue)
                if handle := self._routes.get(type(message)):
                    queue.extend(handle(message))
                else:
                    yield message
                answered += len(queue) > waiting
            raise InvariantError(f"the actors exchanged {MAX_EXCHANGE} messages without coming to rest")
        except Exception:
            self.dropped = list(queue)
            raise
        finally:
            self._busy = False
            queue.clear()
