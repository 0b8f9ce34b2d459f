"""Goes back to the responses that a run has stored: it fetches, follows up, cancels and deletes them."""

from collections import deque
from random import Random

from ninelives.chaos.live.catalogue import RESPONSES, Call
from ninelives.chaos.live.client import Reply
from ninelives.chaos.live.fleet import Fleet
from ninelives.chaos.live.judge import Judge

MAX_KEPT = 1000


def follow_up(call: Call, reply: Reply) -> Call:
    """Its answer depends on the weights that made the first too, so its name has their version."""
    body = {"previous_response_id": reply.id, "input": "Go on.", "truncation": "auto", "store": False}
    body |= {"max_output_tokens": 16, "temperature": 0, "top_logprobs": 1, "model": call.body.get("model")}
    return Call(f"the turn after {call.name} under {reply.weight_version}", RESPONSES, body, key=call.key)


class StoredResponses:
    def __init__(self, fleet: Fleet, judge: Judge) -> None:
        self._fleet = fleet
        self._judge = judge
        self._random = Random(f"{fleet.options.seed} stored")
        self._kept: deque[tuple[Call, Reply]] = deque(maxlen=MAX_KEPT)

    async def keep(self, call: Call, reply: Reply) -> None:
        """One that was left running in the background is cancelled."""
        if reply.is_stored and not reply.failure and not reply.is_abandoned:
            self._kept.append((call, reply))
        elif reply.is_stored and reply.is_abandoned and call.body["background"]:
            state = (await self._expect("POST", f"{reply.id}/cancel", call.key, 200)).state
            self._judge.record.traffic["background responses cancelled"] += state == "cancelled"
            if state in ("queued", "in_progress"):
                self._judge.record.add_violation("misfiled", f"{reply.id} was cancelled, but is {state}")

    async def revisit_one(self) -> None:
        """Any of them, so that some have outlived the server that made them."""
        if not self._kept:
            return
        self._kept.rotate(self._random.randrange(len(self._kept)))
        call, reply = self._kept.pop()
        fetched = await self._expect("GET", reply.id, call.key, 200)
        if fetched.status != 200:
            return
        self._judge.compare(call, fetched)
        if self._fleet.keys:
            await self._expect("GET", reply.id, self._fleet.keys["hostile"], 404)
        await self._judge.require_answer(follow_up(call, reply), stream=self._random.random() < 0.5)
        await self._expect("DELETE", reply.id, call.key, 200, 404)  # its server may be lost before it replies
        await self._expect("GET", reply.id, call.key, 404)
        self._judge.record.traffic["stored responses revisited"] += 1

    async def _expect(self, method: str, path: str, key: str, *statuses: int) -> Reply:
        with self._judge.open_call():
            reply = await self._fleet.front.ask(method, f"{RESPONSES}/{path}", key)
        if reply.status not in statuses:
            got = reply.failure or reply.status
            self._judge.record.add_violation("misfiled", f"{method} {path} got {got}, not {statuses[0]}")
        return reply
