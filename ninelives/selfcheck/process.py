"""One self-check process, as the host sees it."""

import contextlib
import os
import signal
import tempfile
from collections.abc import Callable
from typing import IO

import anyio
import msgspec
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream

from ninelives.actors.child import EXIT_WAIT_S, child_environment, module_command
from ninelives.errors import StartupError, last_line
from ninelives.gpu.supervisor import OUTSIDE_SIGNALS
from ninelives.selfcheck.tasks import ANSWER_MARK, Answer, Task, TaskList

MAX_LINE_BYTES = 1 << 22
STDERR_TAIL_BYTES = 300

OnAnswer = Callable[[Task, Answer], None]


async def run_tasks(
    order: TaskList, timeout_s: Callable[[Task], float], on_answer: OnAnswer | None = None
) -> list[Answer]:
    """Return an answer for each task, up to the first problem. A crash or a hang is its task's problem.

    The process is gone by then, and with it whatever it held of a GPU.
    """
    with tempfile.TemporaryFile() as printed:
        try:
            process = await anyio.open_process(
                module_command("ninelives.selfcheck", str(os.getpid())),
                env=child_environment(),
                stderr=printed,
                start_new_session=True,  # its compilers end with it
            )
        except OSError as error:
            raise StartupError(f"The self-check's process cannot be started: {error}.") from None
        try:
            return await _converse(process, order, timeout_s, on_answer, printed)
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
            with anyio.move_on_after(EXIT_WAIT_S, shield=True):
                await process.aclose()


async def _converse(
    process: Process,
    order: TaskList,
    timeout_s: Callable[[Task], float],
    on_answer: OnAnswer | None,
    printed: IO[bytes],
) -> list[Answer]:
    if process.stdin is None or process.stdout is None:
        raise StartupError("The self-check's process has no pipes.")
    lines, answers = BufferedByteReceiveStream(process.stdout), list[Answer]()
    for task in order.tasks:
        answer = Answer(problem=f"it did not finish within {timeout_s(task):g} s", is_late=True)
        with anyio.move_on_after(timeout_s(task)):
            try:
                if not answers:
                    await process.stdin.send(msgspec.json.encode(order))
                    await process.stdin.aclose()
                await lines.receive_until(ANSWER_MARK, MAX_LINE_BYTES)
                answer = msgspec.json.decode(await lines.receive_until(b"\n", MAX_LINE_BYTES), type=Answer)
            except (anyio.IncompleteRead, anyio.BrokenResourceError, ConnectionError):
                answer = Answer(problem=_explain(await process.wait(), printed))
        answers.append(answer)
        if on_answer:
            on_answer(task, answer)
        if answer.problem:
            break
    return answers


def _explain(code: int, printed: IO[bytes]) -> str:
    if -code in OUTSIDE_SIGNALS:
        raise StartupError(f"The self-check was ended by signal {-code}; is the machine short of memory?")
    if code < 0:
        return f"it crashed with signal {-code} ({signal.strsignal(-code)})"
    printed.seek(max(printed.seek(0, os.SEEK_END) - STDERR_TAIL_BYTES, 0))
    last = last_line(printed.read())
    return f"it exited with status {code}" + (f" ({last})" if last else "")
