//! A domain's NICs.

use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use super::mr::{Mr, Mrs};
use crate::cache::MAX_NICS;
use crate::callback::call_out;
use crate::nic::verbs::Pd;
use crate::{Error, ErrorKind, Registrar, Registration, Request, Result};

/// A NIC of one domain. They are numbered from 0, in the order in which they were added.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Nic(u32);

impl Nic {
    /// The NIC with this number.
    pub const fn new(index: u32) -> Self {
        Self(index)
    }

    /// Its number.
    pub const fn index(self) -> u32 {
        self.0
    }
}

impl fmt::Display for Nic {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "NIC {}", self.0)
    }
}

pub(crate) enum NicKind {
    /// `in_kernel` is its number in the module, if that makes its MRs.
    Verbs {
        pd: Arc<Pd>,
        in_kernel: Option<u32>,
    },
    IoUring,
    /// Its registrar is the caller's code.
    Custom,
}

pub(crate) struct NicEntry {
    registrar: Arc<dyn Registrar>,
    kind: NicKind,
    max_len: usize,
    registrations: AtomicU64,
}

impl NicEntry {
    pub(super) fn max_len(&self) -> usize {
        self.max_len
    }

    pub(crate) fn pd(&self) -> Option<&Arc<Pd>> {
        match &self.kind {
            NicKind::Verbs { pd, .. } => Some(pd),
            NicKind::IoUring | NicKind::Custom => None,
        }
    }

    pub(crate) fn in_kernel(&self) -> Option<u32> {
        match self.kind {
            NicKind::Verbs { in_kernel, .. } => in_kernel,
            NicKind::IoUring | NicKind::Custom => None,
        }
    }

    pub(crate) fn registrations(&self) -> u64 {
        self.registrations.load(Relaxed)
    }

    pub(super) fn count_registration(&self) {
        self.registrations.fetch_add(1, Relaxed);
    }

    pub(super) fn register(&self, request: &Request<'_>) -> Result<Registration> {
        // SAFETY: remote rights on these pages were asked for through an unsafe call.
        call_out(|| unsafe { self.registrar.register(request) })
    }
}

/// It only grows, so reading it takes no lock.
pub(crate) struct Nics([OnceLock<Box<NicEntry>>; MAX_NICS]);

impl Default for Nics {
    fn default() -> Self {
        Self([const { OnceLock::new() }; _])
    }
}

impl Nics {
    pub(crate) fn get(&self, nic: u32) -> Result<&NicEntry> {
        let found = self.0.get(nic as usize).and_then(OnceLock::get);
        found.map(Box::as_ref).ok_or_else(|| {
            Error::invalid(format_args!(
                "there is no NIC {nic} in this domain, which has {}",
                self.iter().count()
            ))
            .remedy("use the number that adding the NIC gave")
        })
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &NicEntry> {
        self.0.iter().map_while(OnceLock::get).map(Box::as_ref)
    }

    /// Whether deregistering may run the caller's code.
    pub(crate) fn any_is_custom(&self) -> bool {
        self.iter().any(|nic| matches!(nic.kind, NicKind::Custom))
    }

    /// Whether each NIC that has one of these MRs could register `len` bytes at once.
    pub(super) fn can_all_register(&self, mrs: &Mrs, len: usize) -> bool {
        mrs.iter()
            .all(|mr| self.get(mr.nic).is_ok_and(|nic| len <= nic.max_len))
    }

    pub(crate) fn add(&self, registrar: Arc<dyn Registrar>, kind: NicKind) -> Result<Nic> {
        let max_len = call_out(|| Ok(registrar.max_len()))?;
        let mut entry = Box::new(NicEntry {
            registrar,
            kind,
            max_len,
            registrations: AtomicU64::new(0),
        });
        for (cell, index) in self.0.iter().zip(0..) {
            match cell.set(entry) {
                Ok(()) => return Ok(Nic(index)),
                Err(refused) => entry = refused,
            }
        }
        let cause = format!("a domain can have {MAX_NICS} NICs, and this one does");
        Err(Error::new(ErrorKind::Limit, libc::ENOSPC, cause).remedy("open another domain"))
    }

    /// The module's own MRs last until their region is unpinned.
    pub(super) fn deregister(&self, mr: &Mr) {
        if !mr.in_kernel {
            let _ = call_out(|| {
                // SAFETY: each MR is deregistered once, with the registrar that made it.
                unsafe { self.get(mr.nic)?.registrar.deregister(mr.registration) };
                Ok(())
            });
        }
    }
}
