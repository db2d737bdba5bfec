//! Registering ahead of time.

mod pieces;

use std::fmt;
use std::ops::Range;

use super::plan::{Ask, Purpose};
use super::{Domain, Inner, Lease, Nic};
use crate::cache::Wanted;
use crate::sys::sync::lock;
use crate::{Access, Error, ErrorKind, Keys, Result};

/// Keys that pinfold picks start here, away from the small numbers that callers like.
const FIRST_PICKED_KEY: u64 = 1 << 63;

/// How to pre-register.
#[derive(Clone, Copy, Default)]
#[non_exhaustive]
pub struct PreregisterOptions<'a> {
    /// The NICs to register with, in parallel. Empty means all.
    pub nics: &'a [Nic],
    /// The region's key for all NICs, which must be unused in this domain. `None` picks one.
    pub key: Option<u64>,
    /// Called after each registration, one call at a time and on any thread, with the bytes done
    /// and the bytes to do, summed over the NICs.
    pub progress: Option<&'a (dyn Fn(u64, u64) + Sync)>,
}

impl<'a> PreregisterOptions<'a> {
    /// Sets [`nics`](field@Self::nics).
    #[must_use]
    pub fn nics(self, nics: &'a [Nic]) -> Self {
        Self { nics, ..self }
    }

    /// Sets [`key`](field@Self::key).
    #[must_use]
    pub fn key(self, key: u64) -> Self {
        Self {
            key: Some(key),
            ..self
        }
    }

    /// Sets [`progress`](field@Self::progress).
    #[must_use]
    pub fn progress(self, progress: &'a (dyn Fn(u64, u64) + Sync)) -> Self {
        Self {
            progress: Some(progress),
            ..self
        }
    }
}

/// A range that stays registered until this is dropped, and hits under every watch.
#[must_use = "the range is deregistered when this is dropped"]
pub struct Preregistered {
    /// In order of address.
    pieces: Vec<Lease>,
    domain: Domain,
    range: Range<usize>,
    access: Access,
    nics: Vec<Nic>,
    key: u64,
}

impl Preregistered {
    /// Its key for all NICs.
    pub fn key(&self) -> u64 {
        self.key
    }

    /// The bytes that were asked for.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// The rights of its keys.
    pub fn access(&self) -> Access {
        self.access
    }

    /// The NICs that it was pre-registered with.
    pub fn nics(&self) -> &[Nic] {
        &self.nics
    }

    /// A NIC's keys, each with the bytes that it serves. There are several if the range is longer
    /// than one of its NICs can register at once, and none for a NIC that it was not made for.
    pub fn pieces(&self, nic: Nic) -> impl Iterator<Item = (Range<usize>, Keys)> {
        let holds = self.pieces.iter().filter_map(Lease::hold);
        holds.filter_map(move |hold| {
            Some((
                hold.leased(),
                hold.payload().grant(nic.index())?.registration.keys,
            ))
        })
    }
}

impl Drop for Preregistered {
    fn drop(&mut self) {
        let inner = &self.domain.inner;
        if inner.is_inherited() {
            return;
        }
        // The promise ends here, so nothing may hit on the strength of it.
        inner.change(|cache| {
            for hold in self.pieces.iter().filter_map(Lease::hold) {
                cache.retire(hold.id());
            }
        });
        lock(&inner.region_keys).remove(&self.key);
    }
}

impl fmt::Debug for Preregistered {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Preregistered");
        fields
            .field("key", &self.key)
            .field("range", &self.range)
            .finish_non_exhaustive()
    }
}

impl Domain {
    /// Registers a range now, with every NIC asked for or with none.
    ///
    /// It is never evicted, and any range within one of its pieces hits with no system call. In
    /// return, the caller leaves the memory mapped and unchanged while the result lives.
    ///
    /// # Safety
    /// As for [`acquire_raw`](Self::acquire_raw).
    pub unsafe fn preregister(
        &self,
        addr: *const u8,
        len: usize,
        access: Access,
        options: &PreregisterOptions<'_>,
    ) -> Result<Preregistered> {
        self.register_ahead(addr, len, access, options, Purpose::Preregister)
    }

    /// As `preregister`, but like an exact lease: byte bounds, no hits, and keys that die with it.
    ///
    /// # Safety
    /// As for [`acquire_exact`](Self::acquire_exact).
    pub(crate) unsafe fn preregister_exact(
        &self,
        addr: *const u8,
        len: usize,
        access: Access,
        options: &PreregisterOptions<'_>,
    ) -> Result<Preregistered> {
        self.register_ahead(addr, len, access, options, Purpose::Exact)
    }

    fn register_ahead(
        &self,
        addr: *const u8,
        len: usize,
        access: Access,
        options: &PreregisterOptions<'_>,
        purpose: Purpose,
    ) -> Result<Preregistered> {
        let inner = &*self.inner;
        let mut nics = if options.nics.is_empty() {
            self.nics().collect()
        } else {
            options.nics.to_vec()
        };
        nics.sort_unstable();
        nics.dedup();
        let nic = nics.first().map_or(0, |nic| nic.index());
        let wanted = Wanted {
            nic,
            addr: addr.expose_provenance(),
            len,
            rights: access.bits(),
        };
        let mut whole = Ask::new(wanted, purpose);
        inner
            .check_arguments(&whole)
            .map_err(|error| inner.explain(error, &whole, "pre-register"))?;

        let mut region = Preregistered {
            pieces: Vec::new(),
            key: inner.claim_key(options.key)?,
            domain: self.clone(),
            range: whole.bytes(),
            access: access.with_implied(),
            nics,
        };
        let filled = inner.fill_pieces(&mut region, &mut whole, options.progress);
        filled.map_err(|error| inner.explain(error, &whole, "pre-register"))?;
        Ok(region)
    }
}

impl Inner {
    fn claim_key(&self, chosen: Option<u64>) -> Result<u64> {
        let mut keys = lock(&self.region_keys);
        let unused = || {
            let after_last = keys
                .last()
                .and_then(|last| last.checked_add(1))
                .unwrap_or(0);
            (after_last.max(FIRST_PICKED_KEY)..=u64::MAX).find(|key| !keys.contains(key))
        };
        let key = chosen.or_else(unused).unwrap_or(FIRST_PICKED_KEY);
        if keys.insert(key) {
            return Ok(key);
        }
        let cause = format!("another region of this domain has the key {key}");
        Err(Error::new(ErrorKind::InvalidInput, libc::EEXIST, cause)
            .remedy("choose another, or end that region first"))
    }
}
