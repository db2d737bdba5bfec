"""PyTorch's tensors, on the CPU."""

import gc
import io
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import pinfold
import pytest
from pinfold import Access, Domain, Team
from ring import Ring
from support import noise

torch = pytest.importorskip("torch", reason="needs PyTorch: run tools/test python --torch")


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.zeros(3, 100, dtype=torch.bfloat16),
        lambda: torch.zeros(3, 100, dtype=torch.float8_e4m3fn)[1],
        lambda: torch.nn.Parameter(torch.zeros(100)),
        lambda: torch.zeros(100).share_memory_(),
        lambda: torch.from_numpy(noise(100)),
    ],
)
def test_bytes_move_through_the_key(domain: Domain, ring: Ring, make: Callable[[], Any]) -> None:
    tensor = make()
    with domain.acquire(tensor, Access.LOCAL_WRITE) as lease:
        ring.write(lease, data := noise(tensor.nbytes, 1).tobytes())
    assert tensor.detach().view(torch.uint8).numpy().tobytes() == data


def shrunk() -> Any:
    tensor = torch.zeros(1000)
    tensor.untyped_storage().resize_(16)
    return tensor


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: torch.zeros(3, 4).T, "not contiguous"),
        (lambda: torch.zeros(1).expand(10), "not contiguous"),
        (lambda: torch.zeros(3, device="meta"), "meta"),
        (lambda: torch.eye(3).to_sparse(), "does not share"),
        (lambda: torch.zeros(3, dtype=torch.complex64).conj(), "conjugate"),
        (lambda: torch.zeros(1, dtype=torch.complex128).conj().imag, "negation"),
        (shrunk, "past its storage"),
    ],
)
def test_a_refusal_says_why(domain: Domain, make: Callable[[], Any], why: str) -> None:
    with pytest.raises(pinfold.BadMemoryError, match=why):
        domain.acquire(make())


@pytest.mark.parametrize("view", [lambda it: it, lambda it: it[10:], lambda it: it.numpy()])
@pytest.mark.parametrize(
    "change",
    [
        lambda it: it.resize_(1 << 20),
        lambda it: torch.ones(1 << 20, out=it[:0]),
        lambda it: it.untyped_storage().resize_(0),
        lambda it: it.share_memory_(),
        lambda it: ForkingPickler(io.BytesIO()).dump(it),
    ],
)
def test_what_would_free_the_bytes_is_refused(domain: Domain, view: Any, change: Any) -> None:
    tensor = torch.zeros(1000)
    address = tensor.data_ptr()
    with domain.register(view(tensor)):
        domain.acquire(tensor).close()
        with pytest.raises((BufferError, RuntimeError), match="resiz"):
            change(tensor)
    assert tensor.untyped_storage().data_ptr() == address
    assert tensor.untyped_storage().nbytes() == 4000


def test_a_tensor_can_be_shared_again_afterwards(domain: Domain) -> None:
    tensor = torch.zeros(1000)
    domain.acquire(tensor).close()
    assert tensor.share_memory_().is_shared()


@pytest.mark.parametrize(
    "change", [lambda it: it.set_(), lambda it: setattr(it, "data", torch.ones(3))]
)
def test_other_storage_is_noticed_and_the_old_stays(team: Team, other: Team, change: Any) -> None:
    # So large that freeing it unmaps it.
    tensor = torch.zeros(40 << 20, dtype=torch.uint8)
    segment = other.expose(tensor)
    remote = team.add_peer(other.export()).segment()
    change(tensor)
    gc.collect()
    team.put(noise(1 << 16), remote, notice=b"in vain").wait()
    team.get(back := bytearray(1 << 16), remote).wait()
    assert back == noise(1 << 16).tobytes()
    for call in other.receive, other.export, segment.close:
        with pytest.raises(pinfold.StaleError, match="Tensor"):
            call()


def test_blocks_move_between_tensors_by_tensors_of_indices(team: Team, other: Team) -> None:
    source = torch.randn(64, 16, 128).bfloat16()
    pool = torch.zeros_like(source)
    other.expose(pool)
    ours, theirs = torch.randperm(64)[:20], torch.randperm(64, dtype=torch.int32)[:20]
    remote = team.add_peer(other.export()).segment()
    team.put(source, remote, ours, theirs, block_size=source[0].nbytes).wait()
    assert torch.equal(pool[theirs], source[ours])


def test_a_tensor_that_refers_to_its_own_lease_is_collected(domain: Domain) -> None:
    tensor = torch.zeros(1000)
    tensor.lease = domain.acquire(tensor)
    alive = weakref.ref(tensor)
    del tensor
    gc.collect()
    assert alive() is None and domain.stats()["leases"] == 0


def test_a_slot_becomes_a_tensor(domain: Domain, ring: Ring) -> None:
    with domain.allocate(4096) as slot:
        tensor = torch.from_dlpack(slot).view(torch.float32).fill_(1.5)
    with domain.acquire(tensor) as lease:
        assert ring.read(lease) == tensor.numpy().tobytes()
    assert domain.stats()["registrations"] == 1
