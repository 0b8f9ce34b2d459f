"""`python -m ninelives.selfcheck HOST_PID`: reads an order, and answers each of its tasks."""

import os
import resource
import sys
from typing import NoReturn

import msgspec

from ninelives.actors.child import die_with
from ninelives.errors import NinelivesError
from ninelives.selfcheck.tasks import ANSWER_MARK, Answer, TaskList

MAX_PROBLEM_LENGTH = 300


def main() -> NoReturn:
    die_with(int(sys.argv[1]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    answers = os.dup(1)
    os.dup2(2, 1)  # libraries print
    order = msgspec.json.decode(sys.stdin.buffer.read(), type=TaskList)
    from ninelives.selfcheck.runner import TaskRunner

    runner = TaskRunner(order.spec, order.gpus)
    for task in order.tasks:
        try:
            answer = runner.answer(task)
        except Exception as error:
            # A GPU too full for a context fails as it is opened, before there is a guard.
            is_shortage = isinstance(error, MemoryError) or "out of memory" in str(error)
            answer = Answer(problem=_describe(error), is_shortage=is_shortage)
        os.write(answers, ANSWER_MARK + msgspec.json.encode(answer) + b"\n")
        if answer.problem:
            break
    os._exit(0)


def _describe(error: Exception) -> str:
    """No user's text has been near this process, so any message may be shown."""
    words = " ".join(str(error).split())[:MAX_PROBLEM_LENGTH].rstrip(".")
    return words if isinstance(error, NinelivesError) else f"{type(error).__name__}: {words}"


if __name__ == "__main__":
    main()
