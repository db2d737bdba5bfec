"""Settings, the cache, spaces, errors and logs."""

import errno
import gc
import itertools
import logging
import mmap
import pickle
from typing import Any

import numpy as np
import pinfold
import pytest
from pinfold import Access, Domain
from ring import Ring
from support import noise, run

pytestmark = pytest.mark.filterwarnings("error")
WATCHES = ["module", "uffd", "manual", "none"]


def open_under(watch: str, ring: Ring) -> Domain:
    try:
        domain = Domain(watch=watch)
    except pinfold.UnavailableError as error:
        pytest.skip(f"no {watch} watch: {error.cause}")
    domain.add_io_uring(ring)
    assert domain.watch == watch
    return domain


@pytest.mark.guest
@pytest.mark.parametrize("watch", WATCHES)
def test_a_registered_object_hits(watch: str, ring: Ring) -> None:
    memory = noise(1 << 20)
    with open_under(watch, ring) as domain:
        domain.register(memory)
        gc.collect()
        before = domain.stats()
        for part in memory, memory[5000:9000], memory[-1:]:
            with domain.acquire(part, Access.LOCAL_WRITE) as lease:
                assert ring.read(lease) == part.tobytes()
        after = domain.stats()
        assert (after["hits"], after["registrations"]) == (before["hits"] + 3, 1)
    assert memory.flags.owndata


@pytest.mark.guest
@pytest.mark.parametrize("watch", WATCHES)
def test_new_pages_at_an_old_address_get_a_new_key(watch: str, ring: Ring) -> None:
    addresses = []
    with open_under(watch, ring) as domain:
        for seed in range(5):
            with mmap.mmap(-1, 1 << 16, mmap.MAP_PRIVATE) as memory:
                memory[:] = data = noise(1 << 16, seed).tobytes()
                with domain.acquire(memory) as lease:
                    assert ring.read(lease) == data
                    addresses.append(lease.address)
    assert len(set(addresses)) < len(addresses)


def test_a_registered_object_hits_under_the_hooks() -> None:
    """In a process of its own, since they patch libc."""
    code = """
        import pinfold
        try:
            domain = pinfold.Domain(watch="hooks")
        except pinfold.UnavailableError as error:
            exit(print("skip:", error.cause))
        domain.add_devices()
        domain.register(memory := bytearray(1 << 20))
        domain.acquire(memory).close()
        print(domain.stats()["hits"])
    """
    if (said := run(code)).startswith("skip:"):
        pytest.skip(said)
    assert said == "1\n"


def test_other_objects_are_cached_under_a_watch(ring: Ring) -> None:
    memory = noise(1 << 20)
    with open_under("uffd", ring) as domain:
        for _ in range(3):
            domain.acquire(memory).close()
        assert (domain.stats()["misses"], domain.stats()["hits"]) == (1, 2)
        domain.flush()
        assert domain.stats()["pinned_bytes"] == 0


def test_remote_rights_do_not_outlast_a_lease(domain: Domain) -> None:
    domain.acquire(noise(1 << 16), Access.REMOTE_WRITE).close()
    assert domain.stats()["regions"] == 0


def test_settings_take_text_numbers_and_switches() -> None:
    with Domain(max_bytes="64 MiB", max_regions=7, keep_on_fork=False, watch=None) as domain:
        assert (domain.stats()["max_bytes"], domain.stats()["max_regions"]) == (64 << 20, 7)


def test_an_error_has_its_errno_cause_and_remedy() -> None:
    with pytest.raises(pinfold.InvalidInputError) as raised:
        Domain(max_byte=1)
    for error in raised.value, pickle.loads(pickle.dumps(raised.value)):
        assert type(error) is pinfold.InvalidInputError
        assert isinstance(error, OSError) and isinstance(error, ValueError)
        assert error.errno == errno.EINVAL
        assert error.cause == 'there is no setting "max_byte"'
        assert error.remedy == "the nearest is PINFOLD_MAX_BYTES"
        assert str(error) == f"[Errno 22] {error.cause}; {error.remedy}"


def test_wrong_arguments_are_refused(domain: Domain) -> None:
    with pytest.raises(pinfold.InvalidInputError, match="pinfold.Access"):
        domain.acquire(bytearray(1), 1 << 20)
    with pytest.raises(pinfold.Error, match="NIC 5"):
        domain.acquire(bytearray(1), nic=5)
    with pytest.raises(pinfold.InvalidInputError, match="numa:0"):
        domain.allocate(1, "moon")
    with pytest.raises(pinfold.LimitError):
        domain.allocate(1 << 60)
    with pytest.raises(pinfold.UnavailableError):
        Domain(fabric="verbs").add_devices("no_such_device")
    with pytest.raises(TypeError, match="pyverbs"):
        domain.add_pd("mlx5_0")


def test_closed_objects_say_so(domain: Domain) -> None:
    lease, slot = domain.acquire(bytearray(1)), domain.allocate(1)
    for each in lease, slot, domain:
        each.close()
        each.close()
    for use in lambda: lease.lkey, lambda: memoryview(slot), domain.stats:
        with pytest.raises(pinfold.InvalidInputError, match="closed"):
            use()


@pytest.mark.parametrize("how", ["close", "drop"])
def test_objects_end_in_any_order(how: str) -> None:
    memory = noise(1 << 16)
    for order in itertools.permutations(["domain", "region", "lease", "slot"]):
        ring, domain = Ring(), Domain()
        domain.add_io_uring(ring)
        live: dict[str, Any] = {"domain": domain, "region": domain.register(memory)}
        live |= {"lease": domain.acquire(memory), "slot": domain.allocate(100)}
        del domain
        for name in order:
            live.pop(name).close() if how == "close" else live.pop(name)
            gc.collect(1)
            if "lease" in live:
                assert ring.read(live["lease"]) == memory.tobytes()
        ring.close()
    gc.collect()
    assert memory.flags.owndata


def test_a_slot_is_registered_and_outlives_its_close_for_its_views(
    domain: Domain, ring: Ring
) -> None:
    def used() -> int:
        return next(space.used for space in domain.spaces() if space.name == "host")

    with domain.allocate(4096) as slot:
        assert (slot.nbytes, slot.space) == (4096, "host")
        views = [np.asarray(slot), np.from_dlpack(slot)]
        unconsumed = slot.__dlpack__()
        registrations = domain.stats()["registrations"]
        with domain.acquire(slot, Access.LOCAL_WRITE) as lease:
            assert lease.address == slot.address
            ring.write(lease, b"x" * 4096)
        assert domain.stats()["registrations"] == registrations
    del unconsumed
    while views:
        assert used() == 4096
        assert views.pop().tobytes() == b"x" * 4096
    assert used() == 0


def test_logs_go_to_logging(monkeypatch: pytest.MonkeyPatch, caplog: Any) -> None:
    monkeypatch.setenv("PINFOLD_FROM_THE_FUTURE", "100%s")
    Domain().close()
    (record,) = [it for it in caplog.records if it.levelno == logging.WARNING]
    assert record.name == "pinfold" and "PINFOLD_FROM_THE_FUTURE" in record.getMessage()


def test_it_prints_nothing_unasked_and_imports_no_array_package() -> None:
    code = """
        import sys, pinfold
        pinfold.Team().expose(bytearray(10))
        print(sorted({"numpy", "torch", "asyncio"} & set(sys.modules)))
    """
    assert run(code, PINFOLD_FROM_THE_FUTURE="1") == "[]\n"


def test_a_dropped_domain_lets_go_of_its_regions_at_once(ring: Ring) -> None:
    domain, memory = Domain(), noise(100)
    domain.add_io_uring(ring)
    gc.disable()
    try:
        domain.register(memory)
        assert not memory.flags["OWNDATA"]
        del domain
        assert memory.flags["OWNDATA"]
    finally:
        gc.enable()
