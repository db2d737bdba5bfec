"""Transfers run on the fabric of PINFOLD_FABRIC, and leases on an io_uring."""

import contextlib
from collections.abc import Iterator

import pinfold
import pytest
from ring import Ring
from support import Target


@pytest.fixture
def ring() -> Iterator[Ring]:
    with contextlib.closing(Ring()) as ring:
        yield ring


@pytest.fixture
def domain(ring: Ring) -> Iterator[pinfold.Domain]:
    with pinfold.Domain() as domain:
        domain.add_io_uring(ring)
        yield domain


@pytest.fixture
def team() -> Iterator[pinfold.Team]:
    team = pinfold.Team()
    yield team
    team.close(0)


@pytest.fixture
def other() -> Iterator[pinfold.Team]:
    """A second team in this process, on a domain of its own."""
    team = pinfold.Team()
    yield team
    team.close(0)


@pytest.fixture
def target() -> Iterator[Target]:
    with contextlib.closing(Target(1 << 20)) as target:
        yield target
