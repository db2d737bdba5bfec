"""Threads, signals and asyncio. How soon a signal is answered is in the benchmark."""

import asyncio
import contextlib
import ctypes
import gc
import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pinfold
import pytest
from pinfold import Team
from support import HANG_SECONDS, Target, noise


@pytest.mark.parametrize("call", ["wait", "receive", "close"])
def test_a_wait_lets_threads_run_and_answers_ctrl_c(team: Team, target: Target, call: str) -> None:
    data = noise(1 << 20)
    with target.stopped():
        transfer = team.put(data, team.add_peer(target.exported).segment())
        calls: dict[str, Callable[[], object]]
        calls = {"wait": transfer.wait, "receive": team.receive, "close": team.close}
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            calls[call]()
        if call == "close":
            with pytest.raises(pinfold.Error) as raised:
                transfer.wait(0)
            assert not isinstance(raised.value, TimeoutError)
            return
        assert not transfer.done()
    transfer.wait()
    assert target.holds(data)


def test_ctrl_c_during_a_start_does_not_wait_for_the_transfer(team: Team, target: Target) -> None:
    # The signal is raised, by C alone, while the extension reads this list of blocks.
    items = map(ctypes.CDLL(None).kill, [os.getpid()], [signal.SIGINT])
    blocks = type("Blocks", (), {"__iter__": items.__iter__})()
    with target.stopped(), pytest.raises(KeyboardInterrupt):
        remote = team.add_peer(target.exported).segment()
        team.put(noise(1 << 20), remote, blocks, block_size=1 << 20)
    team.close()
    assert target.holds(noise(1 << 20))


def test_a_wait_that_times_out_can_be_repeated_by_many_threads(team: Team, target: Target) -> None:
    data = noise(1 << 20)
    with ThreadPoolExecutor(3) as threads:
        with target.stopped():
            transfer = team.put(data, team.add_peer(target.exported).segment())
            waits = [threads.submit(transfer.wait) for _ in range(3)]
            with pytest.raises(TimeoutError):
                transfer.wait(0.05)
        assert [wait.result(HANG_SECONDS) for wait in waits] == [None] * 3
    assert target.holds(data)


@pytest.mark.guest
def test_transfers_and_notices_are_awaited(team: Team, other: Team) -> None:
    source, pool = noise(50 << 10), bytearray(50 << 10)
    other.expose(pool)
    remote = team.add_peer(other.export()).segment()

    async def send(block: int) -> None:
        await team.put(source, remote, [block], [block], block_size=1024, notice=bytes([block]))

    async def take() -> int:
        block = (await other.receive_async()).data[0]
        assert pool[block << 10 :][:1024] == source[block << 10 :][:1024].tobytes()
        return block

    async def main() -> None:
        takers = asyncio.gather(*(take() for _ in range(50)))
        await asyncio.gather(*map(send, range(50)))
        assert sorted(await takers) == list(range(50))
        assert await team.fetch_add(remote, 0, 0) == int.from_bytes(pool[:8], "little")

    asyncio.run(asyncio.wait_for(main(), HANG_SECONDS))


def test_cancelling_loses_neither_bytes_nor_notices(
    team: Team, other: Team, target: Target
) -> None:
    data = noise(1 << 20)

    async def main() -> None:
        with target.stopped():
            transfer = team.put(data, team.add_peer(target.exported).segment())
            for waited in transfer, team.receive_async():
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(waited, 0.05)
        await transfer
        await other.notify(other.add_peer(team.export()), b"late")
        assert (await team.receive_async()).data == b"late"

    asyncio.run(asyncio.wait_for(main(), HANG_SECONDS))
    assert target.holds(data)


def test_the_loop_sleeps_beside_a_notice_that_nobody_awaits(
    team: Team, other: Team, target: Target, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(os, "read", read := Mock(wraps=os.read))
    other.notify(other.add_peer(team.export()), b"unread").wait()

    async def main() -> None:
        with target.stopped(), pytest.raises(TimeoutError):
            await asyncio.wait_for(team.put(b"x", team.add_peer(target.exported).segment()), 0.2)

    asyncio.run(main())
    assert 0 < read.call_count < 5


def test_loops_and_threads_share_a_team(team: Team, other: Team) -> None:
    other.expose(counter := bytearray(8))
    remote = team.add_peer(other.export()).segment()

    async def count() -> None:
        for _ in range(200):
            await team.fetch_add(remote, 0)

    with ThreadPoolExecutor(3) as threads:
        loops = [
            threads.submit(asyncio.run, asyncio.wait_for(count(), HANG_SECONDS)) for _ in "abc"
        ]
        for _ in range(200):
            team.fetch_add(remote, 0).wait()
        for loop in loops:
            loop.result()
    assert int.from_bytes(counter, "little") == 800


def test_closing_a_team_wakes_all_that_wait(team: Team, target: Target) -> None:
    async def main() -> None:
        transfer = team.put(b"x", team.add_peer(target.exported).segment())
        in_threads = map(asyncio.to_thread, [transfer.wait, team.receive])
        waits = asyncio.gather(transfer, team.receive_async(), *in_threads, return_exceptions=True)
        await asyncio.to_thread(time.sleep, 0.1)
        await asyncio.to_thread(team.close, 0)
        assert [isinstance(outcome, pinfold.Error) for outcome in await waits] == [True] * 4

    with target.stopped():
        asyncio.run(asyncio.wait_for(main(), HANG_SECONDS))


def test_a_loop_that_is_closed_in_mid_wait_leaves_no_descriptor(team: Team) -> None:
    async def hear() -> None:
        receiving = asyncio.create_task(team.receive_async())
        await asyncio.sleep(0)
        team.notify(team.add_peer(team.export()), b"")
        await receiving

    def descriptors() -> int:
        asyncio.run(hear())
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    before = descriptors()
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.create_task(team.receive_async())
        loop.run_until_complete(asyncio.sleep(0))
    assert descriptors() <= before
