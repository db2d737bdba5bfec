"""Which objects serve, and that they stay alive and in place."""

import array
import ctypes
import errno
import gc
import mmap
import pickle
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pinfold
import pytest
from pinfold import Access, Domain
from ring import Ring
from support import noise, replace_data


class Named(ctypes.Structure):
    _fields_ = [("Offset", ctypes.c_int64 * 8)]


SERVING: dict[str, Callable[[], Any]] = {
    "array": lambda: np.zeros((4, 5, 6), np.float16),
    "view": lambda: np.zeros((10, 100))[3:5],
    "no dimension": lambda: np.zeros(()),
    "no buffer format": lambda: np.zeros(8, "datetime64[s]"),
    "records": lambda: np.zeros(8, [("Offset", "i8"), ("b", "f4")]),
    "bytearray": lambda: bytearray(5000),
    "memoryview": lambda: memoryview(bytearray(5000))[7:],
    "array.array": lambda: array.array("d", range(100)),
    "mmap": lambda: mmap.mmap(-1, 8192, mmap.MAP_PRIVATE),
    "ctypes": Named,
}


@pytest.mark.parametrize("kind", SERVING)
def test_bytes_move_through_the_key_with_no_copy(domain: Domain, ring: Ring, kind: str) -> None:
    memory = SERVING[kind]()
    with domain.acquire(memory, Access.LOCAL_WRITE) as lease:
        data = noise(lease.nbytes).tobytes()
        ring.write(lease, data)
    assert (memory.tobytes() if isinstance(memory, np.ndarray) else bytes(memory)) == data


def test_an_empty_object_has_a_lease(domain: Domain) -> None:
    with domain.acquire(np.zeros((0, 3))) as lease:
        assert lease.nbytes == 0


def released() -> memoryview:
    view = memoryview(b"abc")
    view.release()
    return view


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: np.zeros(10)[::2], "not contiguous"),
        (lambda: np.zeros(10)[::-1], "not contiguous"),
        (lambda: np.zeros((3, 4)).T, "not contiguous"),
        (lambda: np.broadcast_to(1.0, 100), "not contiguous"),
        (lambda: memoryview(bytearray(10))[::2], "not contiguous"),
        (lambda: b"abc", "read-only"),
        (lambda: np.frombuffer(b"12345678"), "read-only"),
        (lambda: np.zeros(3, object), "Python objects"),
        (lambda: np.zeros(3, [("a", "i8"), ("b", "O")]), "Python objects"),
        (lambda: np.zeros(3, object).data, "Python objects"),
        (lambda: (ctypes.py_object * 3)(), "Python objects"),
        (released, "released"),
    ],
)
def test_a_refusal_says_why(domain: Domain, make: Callable[[], Any], why: str) -> None:
    for call in domain.acquire, domain.register:
        with pytest.raises(pinfold.BadMemoryError, match=why) as raised:
            call(make(), Access.REMOTE_WRITE)
        assert raised.value.remedy


@pytest.mark.parametrize("wrong", ["text", [1, 2], 4096, None])
def test_what_is_not_memory_is_a_type_error(domain: Domain, wrong: Any) -> None:
    with pytest.raises(TypeError, match="buffer protocol"):
        domain.acquire(wrong)


@pytest.mark.parametrize("how", ["acquire", "register"])
def test_the_object_lives_until_it_is_let_go(domain: Domain, how: str) -> None:
    memory = noise(1 << 20)
    alive = weakref.ref(memory)
    holder = getattr(domain, how)(memory[100:])
    del memory
    gc.collect()
    assert alive() is not None
    holder.close()
    assert alive() is None


def test_a_dropped_lease_lets_go(domain: Domain) -> None:
    memory = bytearray(100)
    domain.acquire(memory)
    memory.extend(bytes(1 << 20))
    assert domain.stats()["leases"] == 0


@pytest.mark.parametrize("view", [lambda it: it, lambda it: it[10:], lambda it: it.data[10:]])
def test_numpy_resize_is_refused_until_the_last_holder_goes(domain: Domain, view: Any) -> None:
    memory = noise(1 << 20)
    first, second = domain.acquire(view(memory)), domain.register(memory[:10])
    for holder in first, second:
        with pytest.raises(ValueError, match="resize"):
            memory.resize(1 << 24, refcheck=False)
        holder.close()
    assert memory.flags.owndata
    memory.resize(1 << 24, refcheck=False)


@pytest.mark.parametrize("replaced", ["owner", "view"])
def test_setstate_frees_nothing_and_is_noticed(domain: Domain, replaced: str) -> None:
    # So large that freeing it unmaps it.
    view = np.full(40 << 20, 7, np.uint8)[:4096]
    lease = domain.acquire(view)
    replace_data(view.base if replaced == "owner" else view)
    assert ctypes.string_at(lease.address, 4096) == b"\7" * 4096
    with pytest.raises(pinfold.StaleError, match="other memory") as raised:
        lease.close()
    assert raised.value.errno == errno.ESTALE
    lease.close()


def test_a_held_array_pickles_and_copies(domain: Domain) -> None:
    memory = noise(5000)
    with domain.register(memory):
        copy = pickle.loads(pickle.dumps(memory))
        assert (copy == memory).all() and memory.copy().flags.owndata


@pytest.mark.parametrize("view", [lambda it: it, lambda it: np.ndarray(100, np.uint8, it)])
def test_a_bytearray_cannot_be_resized(domain: Domain, view: Any) -> None:
    memory = bytearray(100)
    with domain.acquire(view(memory)), pytest.raises(BufferError):
        memory.clear()
    memory.clear()


def test_an_mmap_cannot_be_closed_even_beneath_numpy(domain: Domain) -> None:
    memory = mmap.mmap(-1, 8192, mmap.MAP_PRIVATE)
    for view in memory, np.ndarray(8192, np.uint8, memory)[100:]:
        with domain.register(view):
            with pytest.raises(BufferError):
                memory.close()
            with pytest.raises(BufferError):
                memory.resize(1 << 20)
    memory.close()


def test_a_memmap_cannot_be_closed(team: pinfold.Team, tmp_path: Path) -> None:
    memory: Any = np.memmap(tmp_path / "file", mode="w+", shape=8192)
    with team.expose(memory), pytest.raises(BufferError):
        memory._mmap.close()


def test_a_ctypes_resize_is_noticed(domain: Domain) -> None:
    memory = ctypes.create_string_buffer(8)
    region = domain.register(memory)
    ctypes.resize(memory, 1 << 20)
    with pytest.raises(pinfold.StaleError):
        region.close()


def test_an_array_that_refers_to_its_own_lease_is_collected(domain: Domain) -> None:
    class Tagged(np.ndarray[Any, Any]):
        lease: pinfold.Lease

    for memory in Tagged(1000), np.zeros(1000).view(Tagged):
        memory.lease = domain.acquire(memory)
    del memory
    assert domain.stats()["leases"] == 2
    gc.collect()
    assert domain.stats()["leases"] == 0


def test_the_collector_leaves_a_held_memoryview_whole(domain: Domain) -> None:
    memory = bytearray(100)
    cycle: list[object] = [memoryview(memory)]
    cycle += [domain.acquire(cycle[0]), cycle]  # type: ignore[arg-type]
    del cycle
    gc.collect()
    gc.collect()
    memory.clear()
