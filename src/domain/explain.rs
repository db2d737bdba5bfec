//! Checking a request, and saying why one failed.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::Inner;
use super::plan::Ask;
use crate::cache::Wanted;
use crate::sys::maps::Maps;
use crate::sys::page::page_size;
use crate::{Access, Error, ErrorKind, Result};

pub(super) fn check_length(len: usize, longest: usize) -> Result<()> {
    if len <= longest {
        return Ok(());
    }
    let cause = format!("the NIC registers at most {longest} bytes at once");
    Err(Error::new(ErrorKind::Limit, libc::E2BIG, cause)
        .remedy("split it into leases no longer than that"))
}

pub(super) fn stale(bytes: &Range<usize>) -> Error {
    let cause = format!(
        "the pages behind {} bytes at {:#x} have changed since they were leased",
        bytes.len(),
        bytes.start
    );
    Error::new(ErrorKind::Stale, libc::ESTALE, cause).remedy("acquire them again")
}

/// The first thing in this process's mappings that stands in a request's way.
pub(super) fn fault_in_mappings(ask: &Ask) -> Option<Error> {
    fault_in(ask.bytes(), ask.writes())
}

/// Why these bytes of host memory cannot be read, or written.
pub(crate) fn fault_in(bytes: Range<usize>, writes: bool) -> Option<Error> {
    let maps = Maps::open().ok()?;
    let mut addr = bytes.start;
    while addr < bytes.end {
        let (fault, remedy) = match maps.at(addr).ok()? {
            None => (
                "not mapped",
                "check the address and the length, and that it was not freed",
            ),
            Some(mapping) if !mapping.readable && !mapping.writable => {
                ("mapped with no access", "mprotect it first")
            }
            Some(mapping) if writes && !mapping.writable => {
                ("read-only", "ask for no write access, or mprotect it first")
            }
            Some(mapping) => {
                addr = mapping.range.end;
                continue;
            }
        };
        return Some(
            Error::new(
                ErrorKind::BadMemory,
                libc::EFAULT,
                format!("{addr:#x} is {fault}"),
            )
            .remedy(remedy),
        );
    }
    None
}

impl Inner {
    pub(super) fn check_arguments(&self, ask: &Ask) -> Result<()> {
        let Wanted {
            nic,
            addr,
            len,
            rights,
        } = ask.wanted;
        self.check_usable()?;
        self.nics.get(nic)?;
        if Access::from_bits(rights).is_none() {
            return Err(Error::invalid(format!(
                "{:#x} is not an access flag",
                rights & !Access::all().bits()
            ))
            .remedy("combine only LOCAL_WRITE, REMOTE_WRITE, REMOTE_READ and REMOTE_ATOMIC"));
        }
        if len == 0 {
            return Ok(());
        }
        if addr == 0 && ask.buffer.is_none() {
            return Err(Error::invalid("the address is null").remedy("pass the buffer's address"));
        }
        if addr
            .checked_add(len)
            .and_then(|end| end.checked_add(page_size()))
            .is_none()
            || len > isize::MAX as usize
        {
            return Err(Error::invalid("the range wraps around the address space")
                .remedy("check the length"));
        }
        Ok(())
    }

    /// Names the request, and the fault in its memory if that is why a NIC refused it.
    #[cold]
    pub(super) fn explain(&self, error: Error, ask: &Ask, verb: &str) -> Error {
        let Wanted { nic, addr, len, .. } = ask.wanted;
        let fault = ask.is_host_memory.then(|| fault_in_mappings(ask)).flatten();
        fault.unwrap_or(error).context(format_args!(
            "cannot {verb} {len} bytes at {addr:#x} on NIC {nic}"
        ))
    }

    pub(super) fn explain_shortage(&self, error: Error, memlock: Option<u64>) -> Error {
        let regions = self.counters.regions.load(Relaxed);
        let bytes = self.counters.registered_bytes.load(Relaxed);
        let remedy = match memlock {
            Some(limit) => format!(
                "RLIMIT_MEMLOCK is {limit} bytes, and this domain has {bytes} registered: release leases, or raise \
                 it with `ulimit -l unlimited`, memlock in /etc/security/limits.conf, or `docker run --ulimit memlock=-1`"
            ),
            None => format!(
                "the limit is the NIC's own or the rdma cgroup's, and was reached with {regions} regions of {bytes} \
                 bytes held: release leases, lease fewer and larger ranges, or raise that limit"
            ),
        };
        error.with_kind(ErrorKind::Limit).remedy(remedy)
    }
}
