"""`python -m ninelives.selfcheck.remote`: checks a spec on a node of a cluster, for a host elsewhere."""

import sys
from collections.abc import Awaitable, Callable, Sequence

import anyio
import msgspec

from ninelives.errors import StartupError
from ninelives.selfcheck.driver import Outcome, self_check
from ninelives.selfcheck.tasks import ANSWER_MARK
from ninelives.specs.worker import WorkerSpec

TIMEOUT_S = 7200.0  # each task has its own, shorter one

Run = Callable[[Sequence[str], bytes], Awaitable[tuple[int, bytes]]]


async def self_check_on_cluster(run: Run, spec: WorkerSpec) -> Outcome:
    """The first rank's node stands for all."""
    timeout_s = TIMEOUT_S + spec.device.tuning_limit_s
    with anyio.move_on_after(timeout_s):
        code, output = await run(("ninelives.selfcheck.remote",), msgspec.json.encode(spec))
        if code:
            raise StartupError(f"The self-check ended with status {code} on the cluster.")
        answer: Outcome | str = msgspec.json.decode(output.rpartition(ANSWER_MARK)[2], type=Outcome | str)
        if isinstance(answer, str):
            raise StartupError(answer)
        return answer
    raise StartupError(f"The self-check did not finish on the cluster within {timeout_s:g} s.")


async def _answer() -> Outcome | str:
    try:
        return await self_check(msgspec.json.decode(sys.stdin.buffer.read(), type=WorkerSpec), gpus=1)
    except StartupError as error:
        return str(error)


if __name__ == "__main__":
    sys.stdout.buffer.write(ANSWER_MARK + msgspec.json.encode(anyio.run(_answer)))
