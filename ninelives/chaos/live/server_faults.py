"""The faults of whole servers behind a router: each is killed, frozen or drained, and brought back."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from random import Random
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

from ninelives.chaos.live.admin import Admin
from ninelives.chaos.live.faults import FaultKind
from ninelives.chaos.live.fleet import Fleet, Host
from ninelives.chaos.live.judge import Judge
from ninelives.chaos.live.record import Fault
from ninelives.chaos.live.server import ServerLost, until

OPEN_CALLS = "ninelives:router_calls_open"
MAX_TRIES = 1000  # to freeze a server while it has calls


class ServerFaults:
    def __init__(self, fleet: Fleet, judge: Judge, admin: Admin, random: Random) -> None:
        self._fleet, self._judge, self._admin, self._random = fleet, judge, admin, random

    def kinds(self) -> list[FaultKind]:
        kinds = [
            FaultKind("server killed", self._kill),
            FaultKind("server frozen", self._freeze),
            FaultKind("rolling restart", self._roll),
        ]
        if self._fleet.options.admin:
            kinds.append(FaultKind("server killed in its sleep", self._kill_asleep))
        return kinds if self._fleet.options.servers else []

    async def _kill(self, fault: Fault) -> None:
        async with self._frozen_with_calls() as host:
            await self._restart(host, SIGKILL)

    async def _kill_asleep(self, fault: Fault) -> None:
        async with self._frozen_with_calls() as host:
            host.server.host.send_signal(SIGCONT)
            await self._admin.put_to_sleep(host)
            await self._restart(host, SIGKILL)

    async def _freeze(self, fault: Fault) -> None:
        async with self._frozen_with_calls() as host:
            await self._until_calls_leave(host)
            host.server.host.send_signal(SIGCONT)

    async def _roll(self, fault: Fault) -> None:
        async with self._frozen_with_calls() as first:
            await self._restart(first, SIGTERM)
        for host in self._fleet.hosts:
            if host is not first:
                async with host.out_of_service():
                    await self._restart(host, SIGTERM)

    @asynccontextmanager
    async def _frozen_with_calls(self) -> AsyncIterator[Host]:
        """So the fault is sure to meet calls. They end before the next fault, since none may meet two."""
        for _ in range(MAX_TRIES):
            host = await self._fleet.busy_host(self._random)
            async with host.out_of_service():
                host.server.host.send_signal(SIGSTOP)
                if has_calls := not await self._has_no_calls(host):
                    yield host
                else:
                    host.server.host.send_signal(SIGCONT)
            if has_calls:
                await self._judge.outlast_open_calls()
                return
        raise ServerLost("The router had no call open on a server that ran some.")

    async def _restart(self, host: Host, number: int) -> None:
        host.server.host.send_signal(number)
        host.server.host.send_signal(SIGCONT)
        status = await host.server.exit_status(self._fleet.timeout_s)
        if number == SIGTERM and status:
            raise ServerLost(f"A drained server exited with status {status}.")
        await self._until_calls_leave(host)
        await host.start()
        await self._admin.catch_up(host)

    async def _has_no_calls(self, host: Host) -> bool:
        return not await self._fleet.front.counter(f'{OPEN_CALLS}{{server="127.0.0.1:{host.port}"}}')

    async def _until_calls_leave(self, host: Host) -> None:
        await until(
            "Calls did not leave a lost server", lambda: self._has_no_calls(host), self._fleet.timeout_s
        )
