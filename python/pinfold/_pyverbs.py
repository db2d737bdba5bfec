"""Finding the `struct ibv_pd *` in a pyverbs PD, which has no accessor for it."""

import ctypes
import sys
from errno import EOPNOTSUPP
from typing import Any

from ._errors import UnavailableError, closed


class _IbvPd(ctypes.Structure):
    _fields_ = [("context", ctypes.c_void_p), ("handle", ctypes.c_uint32)]


def address_of(pd: Any) -> int:
    module = sys.modules.get("pyverbs.pd")
    if module is None or not issubclass(type(pd), module.PD):
        raise TypeError(f"a {type(pd).__name__} is neither a pyverbs PD nor an ibv_pd's address")
    # It is the first field that PD adds to its base class.
    address = ctypes.c_void_p.from_address(id(pd) + module.PD.__base__.__basicsize__).value
    if address is None:
        raise closed("PD")
    if _IbvPd.from_address(address).handle != pd.handle:
        cause = "this version of pyverbs lays out its PD in an unknown way"
        raise UnavailableError(EOPNOTSUPP, cause, "pass the address of the ibv_pd")
    return address
