"""A DLPack producer that says whatever a test wants."""

import ctypes
from ctypes import c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any


class _Versioned(ctypes.Structure):
    _fields_ = [
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", c_void_p),
        ("byte_offset", c_uint64),
    ]


_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Producer:
    """Claims `count` items at `address`. `fields` replace those of a plain tensor of host bytes."""

    def __init__(self, address: int, count: int, **fields: int) -> None:
        plain = {"major": 1, "device_type": 1, "ndim": 1, "code": 1, "bits": 8, "lanes": 1}
        self._managed = _Versioned(data=address, shape=(c_int64 * 1)(count), **plain | fields)

    def __dlpack__(self, **options: object) -> Any:
        return _new_capsule(ctypes.addressof(self._managed), b"dltensor_versioned", None)
