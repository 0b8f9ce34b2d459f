import asyncio
import socket

from ninelives.actors.turns import Turns


async def test_a_socket_is_read_in_the_middle_of_a_burst():
    loop, turns, seen = asyncio.get_running_loop(), Turns(4), []
    ours, theirs = socket.socketpair()

    async def take_turn(number):
        await turns.wait()
        seen.append(number)
        if number == 0:
            theirs.send(b"!")

    with ours, theirs:
        loop.add_reader(ours, lambda: seen.append(ours.recv(1)))
        await asyncio.gather(*map(take_turn, range(100)))
        loop.remove_reader(ours)
    assert seen.index(b"!") <= 4
    assert [one for one in seen if one != b"!"] == list(range(100))


async def test_a_waiter_that_leaves_holds_nobody_up():
    turns = Turns(1)
    waiters = [asyncio.create_task(turns.wait()) for _ in range(5)]
    await asyncio.sleep(0)
    waiters[2].cancel()
    async with asyncio.timeout(60):
        await asyncio.wait(waiters)
        await turns.wait()
    assert [waiter.cancelled() for waiter in waiters] == [False, False, True, False, False]


async def test_waiters_that_have_left_use_up_no_turns():
    """Clients can hang up faster than turns come, so their places would pile up ahead of everyone else."""
    turns = Turns(1)
    *leavers, last = (asyncio.create_task(turns.wait()) for _ in range(200))
    await asyncio.sleep(0)
    for leaver in leavers:
        leaver.cancel()
    for _ in range(10):
        await asyncio.sleep(0)
    assert last.done()
