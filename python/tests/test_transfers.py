"""Segments, peers, batches, notices and counters."""

import array
import contextlib
import errno
import gc
import itertools
import mmap
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pinfold
import pytest
from pinfold import Domain, RemoteSegment, Team
from support import HANG_SECONDS, Target, noise, replace_data


def reach(team: Team, owner: Team, memory: Any) -> RemoteSegment:
    index = owner.expose(memory).index
    return team.add_peer(owner.export()).segment(index)


def test_a_put_and_a_get_need_no_call_from_the_target(team: Team, target: Target) -> None:
    remote = team.add_peer(target.exported).segment()
    data = noise(remote.nbytes)
    team.put(data, remote).wait()
    data[1000:1005] = list(b"hello")
    with team.put(b"hello", remote, offset=1000):
        pass
    assert target.holds(data)
    team.get(back := bytearray(300_000), remote, offset=999).wait()
    assert back == data[999:300_999].tobytes()


@pytest.mark.guest
@pytest.mark.parametrize("block_size", [24, 32 << 10])
def test_blocks_go_where_their_indices_say(team: Team, other: Team, block_size: int) -> None:
    source = noise(40 * block_size).reshape(40, -1)
    pool, back, expected = (np.zeros((50, block_size), np.uint8) for _ in range(3))
    ours, theirs = np.arange(39, 0, -3), np.arange(13) * 7 % 50
    remote = reach(team, other, pool)
    team.put(source, remote, ours, theirs, block_size=block_size).wait()
    expected[theirs] = source[ours]
    assert (pool == expected).all()
    team.get(back, remote, remote_blocks=theirs, block_size=block_size).wait()
    assert (back[:13] == source[ours]).all() and not back[13:].any()


@pytest.mark.parametrize(
    "indices",
    [
        [5, 3, 1],
        range(5, 0, -2),
        array.array("i", [5, 3, 1]),
        {0: 5, 1: 3, 2: 1}.values(),
        np.arange(6)[::-2],
        [np.int8(5), np.uint64(3), 1],
        *(np.array([5, 3, 1], kind) for kind in ["i4", "u1", "u8", ">i8", ">i4"]),
    ],
)
def test_indices_are_any_integers(team: Team, other: Team, indices: Any) -> None:
    remote = reach(team, other, pool := bytearray(6))
    team.put(b"aabbccddeeff", remote, indices, block_size=2).wait()
    assert pool == b"ffddbb"


def test_an_iterator_of_indices_serves_every_start(team: Team, other: Team) -> None:
    remote, source = reach(team, other, pool := bytearray(2)), bytearray(2)
    batch = team.batch().put(source, remote, reversed(range(2)), block_size=1)
    for data in b"ab", b"cd":
        source[:] = data
        batch.start().wait()
        assert pool == data[::-1]


def test_a_number_that_does_not_fit_is_invalid_input(team: Team, other: Team) -> None:
    remote, domain = reach(team, other, bytearray(8)), team.domain
    calls: list[Callable[[int], object]] = [
        remote.peer.segment,
        domain.allocate,
        domain.add_io_uring,
        lambda number: domain.acquire(b"x", number),
        lambda number: domain.acquire(b"x", nic=number),
        lambda number: team.fetch_add(remote, number),
        lambda number: Team(domain, nics=[number]),
        lambda number: Team(domain, port=number),
        lambda number: Team(domain, gid_index=number),
    ]
    for call, number in itertools.product(calls, [-1 << 40, 1 << 64]):
        with pytest.raises(pinfold.InvalidInputError, match=f"{number}.* is out of range"):
            call(number)


def test_blocks_may_differ_in_length(team: Team, other: Team) -> None:
    remote = reach(team, other, pool := bytearray(b"." * 12))
    blocks = [0, 4, 6], [7, 0, 0]
    team.put(b"one two", remote, *blocks, block_size=1, lengths=[3, 3, 0], offset=2).wait()
    assert pool == b"..two....one"


@pytest.mark.parametrize(
    ("arguments", "error", "why"),
    [
        ({"local_blocks": [0, 10], "block_size": 10}, ValueError, "block 1, with local index 10"),
        ({"remote_blocks": [0, 20], "block_size": 10}, ValueError, "remote index 20"),
        ({"local_blocks": [0, -1], "block_size": 10}, ValueError, "negative"),
        ({"remote_blocks": [0, 1 << 62], "block_size": 4}, ValueError, "out of bounds"),
        ({"lengths": [1, -1], "block_size": 10}, ValueError, "negative"),
        ({"remote_blocks": [0, 1 << 64], "block_size": 4}, pinfold.Error, "out of range"),
        ({"lengths": np.array([1, -1]).view("u8"), "block_size": 4}, pinfold.Error, "out of range"),
        ({"lengths": [1], "block_size": 1 << 63}, pinfold.Error, "out of range"),
        ({"offset": 1 << 63}, pinfold.Error, "out of range"),
        ({"offset": 1.0}, TypeError, "'float' object cannot be interpreted as an integer"),
        ({"local_blocks": {8, 1}, "block_size": 1}, TypeError, "order"),
        ({"local_blocks": {0: 1}, "block_size": 1}, TypeError, "order"),
        ({"offset": 101}, ValueError, "200 bytes"),
        ({"offset": -1}, ValueError, "negative"),
        ({"local_blocks": [0], "remote_blocks": [0, 1], "block_size": 1}, ValueError, "same len"),
        ({"local_blocks": [0]}, ValueError, "block_size"),
        ({"local_blocks": [0], "block_size": 0}, ValueError, "block_size"),
        ({"block_size": 10}, ValueError, "no blocks"),
        ({"notice": bytes(4097)}, pinfold.LimitError, "4096"),
        ({"notice": 5}, TypeError, "bytes-like"),
        ({"local_blocks": np.zeros(2), "block_size": 1}, TypeError, "integers"),
        ({"local_blocks": np.ones(2, bool), "block_size": 1}, TypeError, "integers"),
        ({"local_blocks": np.ones((2, 2), int), "block_size": 1}, TypeError, "one dimension"),
        ({"local_blocks": 3, "block_size": 1}, TypeError, "integers"),
    ],
)
def test_a_wrong_block_moves_nothing(
    team: Team, other: Team, arguments: dict[str, Any], error: type[Exception], why: str
) -> None:
    remote, source = reach(team, other, pool := bytearray(200)), noise(100)
    with pytest.raises(error, match=why):
        team.put(source, remote, **arguments)
    team.notify(remote.peer, b"flush").wait()
    assert not any(pool) and source.flags.owndata


def test_the_wrong_side_is_refused(team: Team, other: Team) -> None:
    remote = reach(team, other, bytearray(100))
    with pytest.raises(pinfold.BadMemoryError, match="read-only"):
        team.get(b"12345", remote)
    with pytest.raises(pinfold.BadMemoryError, match="read-only"):
        team.expose(b"12345")
    with pytest.raises(TypeError, match="peer.segment"):
        team.put(b"12345", remote.peer)  # type: ignore[arg-type]
    with pytest.raises(pinfold.InvalidInputError, match="another team"):
        other.put(b"12345", remote)
    with pytest.raises(pinfold.InvalidInputError, match="another team"):
        other.notify(remote.peer, b"")
    with pytest.raises(TypeError, match="goes to a Peer"):
        team.notify(remote, b"")  # type: ignore[arg-type]
    with pytest.raises(pinfold.Error, match="no segment 1; expose") as raised:
        remote.peer.segment(1)
    assert raised.value.errno == errno.ENXIO
    with pytest.raises(pinfold.InvalidInputError):
        team.add_peer(other.export()[:-1])


@pytest.mark.guest
def test_a_notice_follows_a_batch_of_layers_and_is_answered(team: Team, other: Team) -> None:
    layers = [noise(1 << 18, seed) for seed in range(3)]
    pools = [np.zeros_like(layer) for layer in layers]
    assert [other.expose(pool).index for pool in pools] == [0, 1, 2]
    peer, batch = team.add_peer(other.export()), team.batch()
    for index, layer in enumerate(layers):
        batch.put(layer, peer.segment(index))
    batch.notify(peer, b"request 7")
    for _ in range(2):
        transfer = batch.start()
        notice = other.receive(HANG_SECONDS)
        assert notice and notice.data == b"request 7"
        assert all((pool == layer).all() for pool, layer in zip(pools, layers, strict=True))
        assert other.add_peer(team.export()) == notice.peer
        other.notify(notice.peer, b"thanks")
        assert team.receive(HANG_SECONDS) == pinfold.Notice(peer, b"thanks")
        transfer.wait()
        layers[1] += 1
    assert other.receive(0) is None


@pytest.mark.guest
def test_counters_are_atomic(team: Team, other: Team) -> None:
    remote = reach(team, other, counters := np.zeros(2, np.int64))
    with ThreadPoolExecutor(4) as threads:
        tickets = threads.map(lambda _: team.fetch_add(remote, 8).wait(), range(40))
        assert sorted(tickets) == list(range(40))
    assert team.fetch_add(remote, 8, -41).wait() == 40
    assert team.compare_swap(remote, 8, 0, 5).wait() == (1 << 64) - 1
    assert team.compare_swap(remote, 0, 0, 5).wait() == 0
    assert list(counters) == [5, -1]
    for offset, value in (16, 1), (-8, 1), (4, 1), (0, 1 << 64):
        with pytest.raises(pinfold.InvalidInputError):
            team.fetch_add(remote, offset, value)


@pytest.mark.parametrize("watch", ["auto", "manual", "none"])
@pytest.mark.parametrize("how", ["register", "expose"])
def test_transfers_of_a_registered_object_register_nothing(
    other: Team, watch: str, how: str
) -> None:
    source = noise(1 << 20)
    with Domain(watch=watch) as domain, Team(domain) as team:
        remote = reach(team, other, pool := np.zeros_like(source))
        domain.register(source) if how == "register" else team.expose(source)
        team.put(b"connect", remote).wait()
        before = domain.stats()["registrations"]
        team.put(source[1 << 16 :], remote, range(15), block_size=1 << 16).wait()
        assert domain.stats()["registrations"] == before
        assert team.stats()["zero_copy_bytes"] >= 15 << 16
        assert (pool[: 15 << 16] == source[1 << 16 :]).all()


@pytest.mark.guest
@pytest.mark.parametrize("watch", ["auto", "manual"])
def test_a_freed_array_leaves_no_key_behind(other: Team, watch: str) -> None:
    with Domain(watch=watch) as domain, Team(domain) as team:
        remote = reach(team, other, pool := bytearray(1 << 17))
        for seed in range(3):
            with mmap.mmap(-1, len(pool), mmap.MAP_PRIVATE) as memory:
                memory[:] = noise(len(pool), seed).tobytes()
                team.put(memory, remote).wait()
                assert pool == memory[:]


@pytest.mark.guest
def test_dropping_everything_in_flight_loses_no_byte(team: Team, target: Target) -> None:
    source = noise(1 << 20)
    alive = weakref.ref(source)
    with target.stopped():
        team.put(source, team.add_peer(target.exported).segment())
        with pytest.raises(ValueError, match="resize"):
            source.resize(1 << 24, refcheck=False)
        del source
        gc.collect()
        assert alive() is not None
    team.close()
    assert alive() is None and target.holds(noise(1 << 20))


def test_a_dropped_transfer_lets_go_at_a_later_call(team: Team, target: Target) -> None:
    source = noise(1 << 20)
    alive = weakref.ref(source)
    with target.stopped():
        team.put(source, team.add_peer(target.exported).segment())
    del source
    for _ in range(HANG_SECONDS * 100):
        if alive() is None:
            break
        team.receive(0.01)
    assert alive() is None


def test_a_segment_outlives_its_handle_its_object_and_its_teams_handle(team: Team) -> None:
    owner = Team()
    remote = reach(team, owner, np.zeros(40 << 20, np.uint8))
    alive = weakref.ref(owner)
    del owner
    gc.collect()
    team.put(noise(1 << 16), remote).wait()
    team.get(back := bytearray(1 << 16), remote).wait()
    assert back == noise(1 << 16).tobytes()
    assert (found := alive())
    found.close()


def test_a_get_into_an_array_that_left_is_noticed(team: Team, target: Target) -> None:
    sink = np.zeros(1 << 20, np.uint8)
    with target.stopped():
        transfer = team.get(sink, team.add_peer(target.exported).segment())
        replace_data(sink)
    with pytest.raises(pinfold.StaleError, match="ndarray"):
        transfer.wait()


def test_a_notice_waits_until_a_segment_that_left_is_closed(team: Team, other: Team) -> None:
    pool = np.zeros(100, np.uint8)
    segment = other.expose(pool)
    remote = team.add_peer(other.export()).segment()
    replace_data(pool)
    team.put(b"lost", remote, notice=b"kept").wait()
    for call in other.receive, other.export, segment.close:
        with pytest.raises(pinfold.StaleError):
            call()
    assert (notice := other.receive(0)) and notice.data == b"kept"


@pytest.mark.guest
def test_a_closed_segment_is_stale_and_its_object_free(team: Team, other: Team) -> None:
    pool = bytearray(100)
    with other.expose(pool) as segment:
        remote = team.add_peer(other.export()).segment(segment.index)
        team.put(b"first", remote).wait()
    with pytest.raises(pinfold.StaleError):
        team.put(b"later", remote).wait()
    assert pool.startswith(b"first")
    pool.clear()
    assert team.add_peer(other.export()) == remote.peer


def test_closing_a_segment_waits_for_the_transfers_from_it(team: Team, target: Target) -> None:
    source = noise(1 << 20)
    with team.expose(source):
        transfer = team.put(source, team.add_peer(target.exported).segment())
    transfer.wait()
    assert target.holds(source)


def test_an_exception_leaves_a_segment_at_once_and_it_ends_with_its_transfers(
    team: Team, other: Team, target: Target
) -> None:
    source = noise(1 << 20)
    with target.stopped():
        with pytest.raises(TimeoutError), team.expose(source):
            remote = other.add_peer(team.export()).segment()
            transfer = team.put(source, team.add_peer(target.exported).segment())
            transfer.wait(0)
        assert not transfer.done()
    transfer.wait()
    assert source.flags.owndata and target.holds(source)
    with pytest.raises(pinfold.StaleError):
        other.put(b"late", remote).wait()
    with pytest.raises(KeyError), team.expose(source):
        raise KeyError
    assert source.flags.owndata


def test_threads_expose_export_and_close_at_once(team: Team, other: Team) -> None:
    def serve(_: int) -> None:
        with team.expose(bytearray(8)) as segment:
            other.add_peer(team.export()).segment(segment.index)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(serve, range(500)))


def test_a_slot_may_be_closed_while_it_is_in_use(team: Team, target: Target) -> None:
    with target.stopped(), team.domain.allocate(1 << 20) as slot:
        np.asarray(slot)[:] = noise(1 << 20)
        transfer = team.put(slot, team.add_peer(target.exported).segment())
        lease, segment = team.domain.acquire(slot), team.expose(slot)
    transfer.wait()
    assert target.holds(noise(1 << 20))
    for call in team.export, lease.close, segment.close:
        call()


def test_later_transfers_do_not_keep_a_segment_from_closing(
    team: Team, target: Target, monkeypatch: pytest.MonkeyPatch
) -> None:
    source, later = noise(1 << 20), list[pinfold.Transfer[None]]()

    def while_closing(seconds: float) -> None:
        if not later:
            later.append(team.put(source, team.add_peer(target.exported).segment()))
            first.close()
        assert not later[0].done()

    with contextlib.closing(Target(1 << 20)) as silent, silent.stopped(), target.stopped():
        segment, first = team.expose(source), team.add_peer(silent.exported)
        team.put(source, first.segment())
        monkeypatch.setattr(time, "sleep", while_closing)
        segment.close()
        monkeypatch.undo()
    later[0].wait()
    assert target.holds(source)


def test_closing_a_peer_ends_its_transfers_and_no_others(
    team: Team, other: Team, target: Target
) -> None:
    with target.stopped():
        with team.add_peer(target.exported) as peer:
            transfer = team.put(noise(1000), peer.segment())
        with pytest.raises(pinfold.StaleError):
            transfer.wait(0)
        peer.close()
    team.put(b"fine", reach(team, other, pool := bytearray(4))).wait()
    assert pool == b"fine"


def test_a_failure_that_nobody_waits_for_is_logged(team: Team, target: Target, caplog: Any) -> None:
    with target.stopped():
        team.put(noise(1000), team.add_peer(target.exported).segment())
        team.close(0)
    assert "a transfer failed unobserved" in caplog.text


def test_an_exception_leaves_a_team_at_once(target: Target) -> None:
    source = noise(1000)
    with target.stopped(), pytest.raises(KeyError), Team() as team:
        transfer = team.put(source, team.add_peer(target.exported).segment())
        raise KeyError
    assert transfer.done() and source.flags.owndata
    with pytest.raises(pinfold.Error):
        transfer.wait()
    for call in team.export, team.receive, team.batch().start:
        with pytest.raises(pinfold.InvalidInputError, match="closed"):
            call()


def test_a_killed_peer_is_an_error_and_its_successor_a_new_peer() -> None:
    with Domain(peer_timeout="3s") as domain, Team(domain) as team:
        with contextlib.closing(Target(100, "decode")) as first:
            old = team.add_peer(first.exported).segment()
            team.put(b"first", old).wait()
        with pytest.raises((pinfold.PeerError, pinfold.StaleError)):
            team.put(b"nobody", old).wait()
        with contextlib.closing(Target(100, "decode")) as second:
            new = team.add_peer(second.exported).segment()
            assert new.peer != old.peer
            team.put(noise(100), new).wait()
            with pytest.raises(pinfold.StaleError):
                team.put(b"stale", old).wait()
            assert second.holds(noise(100))


def test_a_silent_peer_is_a_connection_error(target: Target) -> None:
    with Domain(peer_timeout="200ms") as domain, Team(domain) as team, target.stopped():
        with pytest.raises(ConnectionError) as raised:
            team.put(b"anyone?", team.add_peer(target.exported).segment()).wait()
    assert isinstance(raised.value, pinfold.PeerError) and raised.value.errno == errno.ETIMEDOUT


def test_a_team_can_be_its_own_peer(team: Team) -> None:
    remote = reach(team, team, pool := bytearray(5))
    team.put(b"hello", remote, notice=b"to myself").wait()
    assert pool == b"hello" and team.receive(0) == pinfold.Notice(remote.peer, b"to myself")
