//! A domain's NICs.

use std::fmt;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, RwLock};

use super::mr::{Mr, Mrs};
use crate::cache::MAX_NICS;
use crate::callback::call_out;
use crate::nic::fabric::FabricNic;
use crate::nic::verbs::Pd;
use crate::sys::sync::{read_lock, write_lock};
use crate::{Error, ErrorKind, Registrar, Registration, Request, Result};

/// A NIC of one domain. Each gets the lowest number that is free, from 0.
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
    Fabric(Arc<FabricNic>),
    IoUring,
    /// Its registrar is the caller's code.
    Custom,
}

pub(crate) struct NicEntry {
    number: AtomicU32,
    registrar: Arc<dyn Registrar>,
    kind: NicKind,
    max_len: usize,
    registrations: AtomicU64,
    deregistrations: AtomicU64,
    /// From the low bits up: the calls that are using it, [`LEAVING`], and all that have used it.
    users: AtomicU64,
}

/// It is being removed, and only deregisters.
const LEAVING: u64 = 1 << 31;
const ENTERED: u64 = 1 << 32;

/// A NIC that cannot be removed while this lives.
pub(crate) struct NicInUse(Arc<NicEntry>);

impl Deref for NicInUse {
    type Target = NicEntry;

    fn deref(&self) -> &NicEntry {
        &self.0
    }
}

impl Drop for NicInUse {
    fn drop(&mut self) {
        self.users.fetch_sub(1, SeqCst);
    }
}

impl NicEntry {
    pub(super) fn number(&self) -> u32 {
        self.number.load(Relaxed)
    }

    pub(super) fn max_len(&self) -> usize {
        self.max_len
    }

    pub(crate) fn pd(&self) -> Option<&Arc<Pd>> {
        match &self.kind {
            NicKind::Verbs { pd, .. } => Some(pd),
            NicKind::Fabric(_) | NicKind::IoUring | NicKind::Custom => None,
        }
    }

    pub(crate) fn fabric(&self) -> Option<&Arc<FabricNic>> {
        match &self.kind {
            NicKind::Fabric(nic) => Some(nic),
            NicKind::Verbs { .. } | NicKind::IoUring | NicKind::Custom => None,
        }
    }

    pub(crate) fn in_kernel(&self) -> Option<u32> {
        match self.kind {
            NicKind::Verbs { in_kernel, .. } => in_kernel,
            NicKind::Fabric(_) | NicKind::IoUring | NicKind::Custom => None,
        }
    }

    pub(crate) fn is_io_uring(&self) -> bool {
        matches!(self.kind, NicKind::IoUring)
    }

    pub(crate) fn registrations(&self) -> u64 {
        self.registrations.load(Relaxed)
    }

    pub(super) fn count_registration(&self) {
        self.registrations.fetch_add(1, SeqCst);
    }

    pub(super) fn has_mrs(&self) -> bool {
        self.deregistrations.load(SeqCst) < self.registrations.load(SeqCst)
    }

    pub(super) fn is_leaving(&self) -> bool {
        self.users.load(SeqCst) & LEAVING != 0
    }

    /// None if a call is using the NIC now. Otherwise a value that the next such call changes.
    pub(super) fn calls_if_idle(&self) -> Option<u64> {
        Some(self.users.load(SeqCst)).filter(|users| users & (ENTERED - 1) == 0)
    }

    /// Refuses all new users, unless it has had one since `calls_if_idle`.
    pub(super) fn try_leave(&self, calls: u64) -> bool {
        // Its registrar and its kind each hold the protection domain.
        !self.pd().is_some_and(|pd| Pd::is_shared(pd, 2))
            && self
                .users
                .compare_exchange(calls, LEAVING, SeqCst, SeqCst)
                .is_ok()
    }

    pub(super) fn register(&self, request: &Request<'_>) -> Result<Registration> {
        // SAFETY: remote rights on these pages were asked for through an unsafe call.
        call_out(|| unsafe { self.registrar.register(request) })
    }
}

/// No other lock is taken under one of these.
pub(crate) struct Nics {
    entries: [RwLock<Option<Arc<NicEntry>>>; MAX_NICS],
    /// A bit for each number that has been given out.
    numbers: AtomicU64,
}

impl Default for Nics {
    fn default() -> Self {
        Self {
            entries: [const { RwLock::new(None) }; MAX_NICS],
            numbers: AtomicU64::new(0),
        }
    }
}

impl Nics {
    fn entry(&self, nic: u32) -> Option<Arc<NicEntry>> {
        read_lock(self.entries.get(nic as usize)?).clone()
    }

    fn missing(&self, nic: u32) -> Error {
        Error::invalid(format_args!(
            "there is no NIC {nic} in this domain, which has {}",
            self.numbers().len()
        ))
        .remedy("use the number that adding the NIC gave")
    }

    pub(crate) fn get(&self, nic: u32) -> Result<Arc<NicEntry>> {
        let found = self.entry(nic).filter(|entry| !entry.is_leaving());
        found.ok_or_else(|| self.missing(nic))
    }

    pub(crate) fn enter(&self, nic: u32) -> Result<NicInUse> {
        let entered = self.entry(nic).and_then(|entry| {
            let before = entry.users.fetch_add(ENTERED + 1, SeqCst);
            Some(NicInUse(entry)).filter(|_| before & LEAVING == 0)
        });
        entered.ok_or_else(|| self.missing(nic))
    }

    /// The numbers in use now, in rising order.
    pub(crate) fn numbers(&self) -> impl ExactSizeIterator<Item = Nic> + use<> {
        let mut left = self.numbers.load(SeqCst);
        (0..left.count_ones()).map(move |_| {
            let lowest = left.trailing_zeros();
            left &= left - 1;
            Nic(lowest)
        })
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = Arc<NicEntry>> {
        self.numbers().filter_map(|nic| self.entry(nic.0))
    }

    /// Destroys what is kept on each protection domain for later leases.
    pub(crate) fn release_idle(&self) {
        self.iter()
            .for_each(|nic| nic.pd().into_iter().for_each(|pd| pd.release_idle()));
    }

    /// Destroys idle windows, which count against the same limits as MRs. Says whether there were any.
    pub(crate) fn release_idle_windows(&self) -> bool {
        let release = |nic: Arc<NicEntry>| nic.pd().is_some_and(|pd| pd.windows().release_idle());
        self.iter().map(release).filter(|&any| any).count() > 0
    }

    /// Whether deregistering may run the caller's code.
    pub(crate) fn any_is_custom(&self) -> bool {
        self.iter().any(|nic| matches!(nic.kind, NicKind::Custom))
    }

    pub(super) fn any_is_io_uring(&self) -> bool {
        self.iter().any(|nic| nic.is_io_uring())
    }

    /// The least `max_mr` of the verbs NICs that tell it.
    pub(super) fn fewest_keys(&self) -> u64 {
        let keys = self
            .iter()
            .filter_map(|nic| u64::try_from(nic.pd()?.limits().max_mr).ok());
        keys.filter(|&keys| keys > 0).min().unwrap_or(u64::MAX)
    }

    /// Whether each NIC that has one of these MRs could register `len` bytes at once.
    pub(super) fn can_all_register(&self, mrs: &Mrs, len: usize) -> bool {
        mrs.iter()
            .all(|mr| self.get(mr.nic).is_ok_and(|nic| len <= nic.max_len))
    }

    pub(crate) fn add(&self, registrar: Arc<dyn Registrar>, kind: NicKind) -> Result<Nic> {
        let max_len = call_out(|| Ok(registrar.max_len()))?;
        let entry = Arc::new(NicEntry {
            number: AtomicU32::new(0),
            registrar,
            kind,
            max_len,
            registrations: AtomicU64::new(0),
            deregistrations: AtomicU64::new(0),
            users: AtomicU64::new(0),
        });
        for (cell, index) in self.entries.iter().zip(0..) {
            let mut cell = write_lock(cell);
            if cell.is_none() {
                entry.number.store(index, Relaxed);
                *cell = Some(entry);
                self.numbers.fetch_or(1 << index, SeqCst);
                return Ok(Nic(index));
            }
        }
        let cause = format!("a domain can have {MAX_NICS} NICs, and this one does");
        Err(Error::new(ErrorKind::Limit, libc::ENOSPC, cause).remedy("open another domain"))
    }

    /// Frees the number of a NIC that has left, and has no MR.
    pub(super) fn forget(&self, nic: u32) {
        let mut cell = write_lock(&self.entries[nic as usize]);
        self.numbers.fetch_and(!(1 << nic), SeqCst);
        *cell = None;
    }

    /// The module's own MRs last until their region is unpinned, or their NIC is removed.
    pub(super) fn deregister(&self, mr: &Mr) {
        let Some(entry) = self.entry(mr.nic) else {
            return;
        };
        if !mr.in_kernel {
            let _ = call_out(|| {
                // SAFETY: each MR is deregistered once, with the registrar that made it.
                unsafe { entry.registrar.deregister(mr.registration) };
                Ok(())
            });
        }
        entry.deregistrations.fetch_add(1, SeqCst);
    }
}
