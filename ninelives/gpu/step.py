"""The GPU-step actor. It knows which plans are on the device, and pairs each with its result."""

from collections import deque

from ninelives.errors import InvariantError
from ninelives.messages.base import Message
from ninelives.messages.scheduling import Launch, Retired
from ninelives.messages.steps import StepResult


class GpuStep:
    accepts = (Launch, StepResult)

    def __init__(self) -> None:
        self.unretired: deque[Launch] = deque()  # the scheduler bounds it
        self._retired_step = 0

    def handle(self, message: Message) -> list[Message]:
        match message:
            case Launch():
                self.unretired.append(message)
                return [message.plan]
            case StepResult() if message.step > self._retired_step:
                return [self._retire(message)]
        return []

    def _retire(self, result: StepResult) -> Retired:
        plan = self.unretired[0].plan if self.unretired else None
        if plan is None or (result.step, len(result.rows)) != (plan.step, len(plan.rows)):
            raise InvariantError(f"the result of step {result.step} does not answer the oldest plan")
        self._retired_step = result.step
        return Retired(result.epoch, self.unretired.popleft(), result)
