"""Objects that have only `__dlpack__`."""

import os
import weakref
from typing import Any

import numpy as np
import pinfold
import pytest
from pinfold import Access, Domain
from producer import Producer
from ring import Ring
from support import noise, run


class Versioned:
    def __init__(self, *arrays: Any) -> None:
        self.arrays = list(arrays)

    def __dlpack__(self, **options: Any) -> Any:
        return self.arrays.pop().__dlpack__(**options)


class Legacy:
    def __init__(self, *arrays: Any) -> None:
        self.arrays = list(arrays)

    def __dlpack__(self, stream: None = None) -> Any:
        return self.arrays.pop().__dlpack__()


@pytest.mark.parametrize("producer", [Versioned, Legacy])
def test_the_capsule_alone_keeps_the_memory(domain: Domain, ring: Ring, producer: Any) -> None:
    memory = np.zeros((5, 1, 100), np.float32)
    alive = weakref.ref(memory)
    lease = domain.acquire(producer(memory[1:]), Access.LOCAL_WRITE)
    ring.write(lease, noise(1600).tobytes())
    assert memory[1:].tobytes() == noise(1600).tobytes()
    del memory
    assert alive() is not None
    lease.close()
    assert alive() is None


@pytest.mark.parametrize("producer", [Versioned, Legacy])
def test_strides_are_refused(domain: Domain, producer: Any) -> None:
    for strided in np.zeros((4, 4)).T, np.zeros((4, 4))[:, :2], np.zeros(4)[::-1]:
        with pytest.raises(pinfold.BadMemoryError, match="not contiguous"):
            domain.acquire(producer(strided))


def test_a_read_only_capsule_is_only_read(domain: Domain, ring: Ring) -> None:
    memory = noise(100)
    memory.flags.writeable = False
    with domain.acquire(Versioned(memory)) as lease:
        assert ring.read(lease) == memory.tobytes()
    with pytest.raises(pinfold.BadMemoryError, match="read-only"):
        domain.acquire(Versioned(memory), Access.LOCAL_WRITE)
    with pytest.raises(pinfold.BadMemoryError, match="does not share") as raised:
        domain.acquire(Legacy(memory))
    assert isinstance(raised.value.__cause__, BufferError)


@pytest.mark.parametrize(
    ("fields", "start", "nbytes"),
    [
        ({"byte_offset": 24}, 24, 10),
        ({"bits": 32, "lanes": 2}, 0, 80),
        ({"bits": 4}, 0, 5),
        ({"bits": 4, "flags": 4}, 0, 10),
        ({"minor": 9, "device_type": 3}, 0, 10),
    ],
)
def test_the_fields_give_the_bytes(
    domain: Domain, ring: Ring, fields: dict[str, int], start: int, nbytes: int
) -> None:
    memory = noise(100)
    with domain.acquire(Producer(memory.ctypes.data, 10, **fields)) as lease:
        assert ring.read(lease) == memory[start : start + nbytes].tobytes()


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"major": 2}, "DLPack 2"),
        ({"flags": 2}, "a copy"),
        ({"device_type": 7}, "device type 7"),
        ({"device_type": 2}, "driver does not know it"),
    ],
)
def test_what_cannot_serve_is_refused(domain: Domain, fields: dict[str, int], why: str) -> None:
    memory = noise(100)
    with pytest.raises(pinfold.BadMemoryError, match=why):
        domain.acquire(Producer(memory.ctypes.data, 10, **fields))


@pytest.mark.skipif("TEST_DRIVERS" not in os.environ, reason="the test drivers are not built")
@pytest.mark.parametrize(("space", "device_type"), [("cuda:1", 2), ("hip:0", 10), ("ze:0", 14)])
def test_device_memory_moves_on_the_test_drivers(space: str, device_type: int) -> None:
    code = """
        import random, sys, pinfold
        data = random.randbytes(1 << 18)
        with pinfold.Team() as team, pinfold.Team() as other:
            here, there = (it.domain.allocate(len(data), sys.argv[1]) for it in (team, other))
            other.expose(there)
            remote = team.add_peer(other.export()).segment()
            team.put(data, remote).wait()
            team.get(here, remote, [1, 0], [0, 1], block_size=1 << 17).wait()
            team.put(here, remote).wait()
            team.get(back := bytearray(len(data)), remote).wait()
            assert back == data[1 << 17 :] + data[: 1 << 17]
            print(here.space, *here.__dlpack_device__())
    """
    said = run(code, space, LD_LIBRARY_PATH=os.environ["TEST_DRIVERS"])
    assert said == f"{space} {device_type} {space[-1]}\n"
