//! A lease on keys that page on demand.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use crate::nic::verbs::{OdpMr, Pd};
use crate::{Access, Domain, Error, ErrorKind, Keys, Lease, Result};

/// Keys that page on demand, or under [`Prefer`](crate::OdpPolicy::Prefer) an ordinary lease.
#[must_use = "the keys may stop working once the lease is dropped"]
pub struct OdpLease {
    pub(super) keys: Keys,
    pub(super) range: Range<usize>,
    pub(super) access: Access,
    pub(super) kept: Kept,
    /// Keeps the domain from closing.
    pub(super) domain: Domain,
}

pub(super) enum Kept {
    /// The region of the whole address space belongs to the NIC, and an empty range has none.
    OnDemand {
        region: Option<OdpMr>,
        pd: Arc<Pd>,
    },
    Pinned {
        _lease: Lease,
        why: Error,
    },
}

/// How to [`prefetch`](OdpLease::prefetch). The default maps pages for reading, in the background.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Prefetch {
    /// Map them for the NIC to write.
    pub write: bool,
    /// Return only when they are mapped.
    pub wait: bool,
}

impl Prefetch {
    /// Sets [`write`](field@Self::write).
    #[must_use]
    pub fn write(self, write: bool) -> Self {
        Self { write, ..self }
    }

    /// Sets [`wait`](field@Self::wait).
    #[must_use]
    pub fn wait(self, wait: bool) -> Self {
        Self { wait, ..self }
    }
}

impl OdpLease {
    /// The keys. On demand, they reach whatever is mapped at the time of each transfer.
    pub fn keys(&self) -> Keys {
        self.keys
    }

    /// The bytes that were asked for, or for the whole address space, all.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// Why the keys are pinned after all, if they are. Pinned keys reach the pages that were mapped
    /// when they were leased, so take a new lease for each transfer.
    pub fn fallback(&self) -> Option<&Error> {
        match &self.kept {
            Kept::OnDemand { .. } => None,
            Kept::Pinned { why, .. } => Some(why),
        }
    }

    /// Has the NIC map pages ahead of their use, to spare it the faults. Pinned keys need nothing.
    ///
    /// # Errors
    /// `EOPNOTSUPP` if the NIC cannot prefetch. The keys work all the same.
    pub fn prefetch(&self, addr: *const u8, len: usize, how: Prefetch) -> Result<()> {
        self.domain.check_usable()?;
        let end = addr
            .addr()
            .checked_add(len)
            .filter(|&end| self.range.start <= addr.addr() && end <= self.range.end);
        let Some(end) = end else {
            let cause = format!(
                "cannot prefetch {len} bytes at {addr:p}: the lease is for {:#x?}",
                self.range
            );
            return Err(Error::invalid(cause).remedy("stay within it"));
        };
        if how.write && !self.access.contains(Access::LOCAL_WRITE) {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                libc::EACCES,
                "cannot prefetch for writing on a read-only lease",
            )
            .remedy("acquire it with write access"));
        }
        match &self.kept {
            Kept::OnDemand { pd, .. } => {
                pd.prefetch(self.keys, addr.addr()..end, how.write, how.wait)
            }
            Kept::Pinned { .. } => Ok(()),
        }
    }
}

impl Drop for OdpLease {
    fn drop(&mut self) {
        if let Kept::OnDemand {
            region: Some(_),
            pd,
        } = &self.kept
            && self.access.intersects(Access::REMOTE)
            && !self.domain.is_inherited()
        {
            pd.published_keys()
                .note_end(&self.range, self.keys.rkey, true);
        }
    }
}

impl fmt::Debug for OdpLease {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = out.debug_struct("OdpLease");
        fields
            .field("keys", &self.keys)
            .field("range", &self.range)
            .finish_non_exhaustive()
    }
}
