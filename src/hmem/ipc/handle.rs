//! The IPC handle, and its form as bytes.

use std::hash::{BuildHasher, RandomState};
use std::sync::Mutex;

use crate::hmem::backend::lacks;
use crate::hmem::{BasePtr, Kind};
use crate::sys::fork::PerProcess;
use crate::wire::{Reader, Writer};
use crate::{Error, ErrorKind, Result};

const MAGIC: u64 = u64::from_le_bytes(*b"pinfIPC1");
const PAYLOAD: usize = 128;
const WORDS: usize = 11;
const RESERVED: usize = 0;

static OWNER: PerProcess<Mutex<Option<u64>>> = PerProcess::new();

/// Names this process for good, which its pid does not.
pub(super) fn this_process() -> u64 {
    *OWNER.lock().get_or_insert_with(|| {
        // A child inherits the hasher's keys, but not the pid or the time.
        RandomState::new().hash_one((std::process::id(), std::time::Instant::now()))
    })
}

/// Names a range of one allocation to other processes on this machine. It does not keep the
/// allocation alive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IpcHandle {
    pub(super) kind: Kind,
    pub(super) owner: u64,
    /// The allocation's address, length and identity in the owner.
    pub(super) base: usize,
    pub(super) base_len: usize,
    pub(super) id: u64,
    offset: usize,
    len: usize,
    payload: Box<[u8]>,
}

impl IpcHandle {
    /// The length of a handle of any kind, as bytes.
    pub const SIZE: usize = WORDS * 8 + PAYLOAD;

    pub(in crate::hmem) fn new(base: BasePtr<'_>, offset: usize, len: usize) -> Result<Self> {
        let whole = base.ptr();
        let kind = whole.device().kind;
        if len > whole.len() - offset {
            return Err(Error::invalid("the range spans several allocations")
                .remedy("share each of them by itself"));
        }
        let payload_len = kind.backend().ipc_handle_len();
        let payload_len = payload_len.filter(|&len| len <= PAYLOAD);
        let mut payload = vec![0; payload_len.ok_or_else(|| lacks(kind.name(), "IPC here"))?];
        kind.backend().ipc_handle(base, &mut payload)?;
        Ok(Self {
            kind,
            owner: this_process(),
            base: whole.addr(),
            base_len: whole.len(),
            id: base.id,
            offset,
            len,
            payload: payload.into(),
        })
    }

    /// The kind of the memory.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// Where the range lies in its allocation.
    pub fn range(&self) -> std::ops::Range<usize> {
        self.offset..self.offset + self.len
    }

    pub(super) fn payload(&self) -> &[u8] {
        &self.payload
    }

    /// The bytes to send to a peer.
    pub fn to_bytes(&self) -> [u8; Self::SIZE] {
        let mut body = Writer::default();
        body.u64s([MAGIC, digest(self.kind.name().as_bytes()), self.owner])
            .u64s([self.base as u64, self.base_len as u64, self.id])
            .u64s([self.offset, self.len, self.payload.len(), RESERVED].map(|word| word as u64))
            .raw(&self.payload)
            .raw(&[0; PAYLOAD][self.payload.len()..]);
        let mut out = Writer::default();
        out.u64s([digest(body.written())]).raw(body.written());
        out.finish().try_into().expect("a handle has a fixed size")
    }

    /// Reads what a peer sent. Bytes that were cut short or damaged are refused.
    ///
    /// # Safety
    /// The bytes were not forged: a vendor's driver trusts its own part of them.
    pub unsafe fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let damaged = || {
            let remedy = format!("pass all {} bytes of a handle, unchanged", Self::SIZE);
            Error::invalid("these bytes are not an IPC handle").remedy(remedy)
        };
        if bytes.len() != Self::SIZE {
            return Err(damaged());
        }
        let mut from = Reader::new(bytes, damaged);
        let is_intact = from.u64()? == digest(from.rest());
        let [magic, kind_digest, owner, base, base_len, id] = from.u64s()?;
        let [base, base_len] = [base, base_len].map(|word| word as usize);
        let [offset, len, payload_len, _reserved] = from.u64s()?.map(|word| word as usize);
        if !is_intact
            || magic != MAGIC
            || payload_len > PAYLOAD
            || base.checked_add(base_len).is_none()
            || offset.checked_add(len).is_none_or(|end| end > base_len)
        {
            return Err(damaged());
        }
        let kind = Kind::all().find(|kind| digest(kind.name().as_bytes()) == kind_digest);
        let kind = kind.ok_or_else(|| {
            let cause = "the IPC handle is for a kind of memory that this process has not added";
            Error::new(ErrorKind::Unavailable, libc::ENODEV, cause)
                .remedy("add the kind under the same name in both processes")
        })?;
        Ok(Self {
            kind,
            owner,
            base,
            base_len,
            id,
            offset,
            len,
            payload: from.raw(payload_len)?.into(),
        })
    }
}

/// FNV-1a, since two builds of the library must agree.
fn digest(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |sum, &byte| {
        (sum ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_has_these_bytes() {
        let handle = IpcHandle {
            kind: Kind::System,
            owner: 0x1122_3344_5566_7788,
            base: 0x7f00_0000_1000,
            base_len: 0x3000,
            id: 9,
            offset: 0x10,
            len: 0x20,
            payload: [0xa1, 0xa2, 0xa3].into(),
        };
        let golden = "5a246b87ad6d57da 70696e6649504331 fcb4561cc759b5bf 8877665544332211 \
            00100000007f0000 0030000000000000 0900000000000000 1000000000000000 \
            2000000000000000 0300000000000000 0000000000000000 a1a2a3";
        let packed = handle.to_bytes();
        let hex: String = packed.iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(hex, format!("{:0<432}", golden.replace(' ', "")));
        // SAFETY: the handle is never opened.
        assert_eq!(unsafe { IpcHandle::from_bytes(&packed) }.unwrap(), handle);
    }
}
