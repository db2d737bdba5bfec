"""RDMA registration and transfers for NumPy arrays, PyTorch tensors and any buffer.

A `Team` puts and gets between processes. A `Domain` gives keys for queues of your own.
Whatever pinfold holds stays alive and in place until pinfold is done with it.
"""

import logging as _logging
import os as _os

from . import _native
from ._batch import Batch
from ._domain import Access, Domain, Region, Space
from ._errors import (
    BadMemoryError,
    BusyError,
    Error,
    ForkedError,
    InvalidInputError,
    LimitError,
    PeerError,
    StaleError,
    UnavailableError,
    WaitTimeoutError,
)
from ._native import Lease, Slot
from ._peer import Notice, Peer, RemoteSegment
from ._team import Segment, Team
from ._transfer import Transfer

__all__ = [
    "Access",
    "BadMemoryError",
    "Batch",
    "BusyError",
    "Domain",
    "Error",
    "ForkedError",
    "InvalidInputError",
    "Lease",
    "LimitError",
    "Notice",
    "Peer",
    "PeerError",
    "Region",
    "RemoteSegment",
    "Segment",
    "Slot",
    "Space",
    "StaleError",
    "Team",
    "Transfer",
    "UnavailableError",
    "WaitTimeoutError",
]
__version__: str = _native.VERSION

# Tracebacks and pickles then use the names that will last.
for _name in __all__:
    if globals()[_name].__module__ != __name__:
        globals()[_name].__module__ = __name__

_logging.getLogger(__name__).addHandler(_logging.NullHandler())
_native.start_logs()
_os.register_at_fork(after_in_child=_native.start_logs)
