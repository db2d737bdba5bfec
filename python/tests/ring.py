"""An io_uring as a NIC. Its fixed buffers are pinned pages, so bytes prove a key."""

import ctypes
import mmap
import os
import struct

import pinfold

_SETUP, _ENTER = 425, 426
_READ_FIXED, _WRITE_FIXED = 4, 5
_SQES = 0x10000000
_libc = ctypes.CDLL(None, use_errno=True)


def _syscall(*arguments: object) -> int:
    words = [ctypes.c_long(it) if isinstance(it, int) else it for it in arguments]
    result: int = _libc.syscall(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), "io_uring")
    return result


class Ring:
    def __init__(self) -> None:
        parameters = ctypes.create_string_buffer(120)
        self._fd = _syscall(_SETUP, 1, parameters)
        self._sq_tail = struct.unpack_from("I", parameters, 44)[0]
        self._cq_head, _, _, _, _, self._cqes = struct.unpack_from("6I", parameters, 80)
        self._rings = mmap.mmap(self._fd, mmap.PAGESIZE)
        self._sqe = mmap.mmap(self._fd, 64, offset=_SQES)
        self._submitted = 0
        self._file = _libc.memfd_create(b"far side", 0)

    def fileno(self) -> int:
        return self._fd

    def close(self) -> None:
        self._rings.close()
        self._sqe.close()
        os.close(self._fd)
        os.close(self._file)

    def _run(self, opcode: int, lease: pinfold.Lease) -> None:
        fields = opcode, 0, 0, self._file, 0, lease.address, lease.nbytes, 0, 0, lease.lkey
        self._sqe[:] = struct.pack("BBHiQQIIQH", *fields).ljust(64, b"\0")
        cqe = self._cqes + self._submitted % 2 * 16
        self._submitted += 1
        struct.pack_into("I", self._rings, self._sq_tail, self._submitted)
        _syscall(_ENTER, self._fd, 1, 1, 1, 0, 0)
        (moved,) = struct.unpack_from("i", self._rings, cqe + 8)
        struct.pack_into("I", self._rings, self._cq_head, self._submitted)
        assert moved == lease.nbytes

    def read(self, lease: pinfold.Lease) -> bytes:
        """What the lease's key reaches."""
        self._run(_WRITE_FIXED, lease)
        return os.pread(self._file, lease.nbytes, 0)

    def write(self, lease: pinfold.Lease, data: bytes) -> None:
        os.pwrite(self._file, data, 0)
        self._run(_READ_FIXED, lease)
