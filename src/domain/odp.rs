//! On-demand paging: keys that pin nothing and never go stale.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::{Domain, Lease, Nic};
use crate::hmem::{self, Flags, Kind};
use crate::nic::verbs::{OdpMr, Pd};
use crate::{Access, Error, ErrorKind, Keys, OdpCapabilities, OdpOperations, Result, Transport};

/// What to do on a NIC that cannot page on demand as asked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OdpPolicy {
    /// Fail with `EOPNOTSUPP`, naming what it lacks.
    #[default]
    Require,
    /// Take an ordinary lease from the pinning cache.
    Prefer,
}

/// What on-demand keys cover.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OdpScope {
    /// Exactly the bytes asked for, until the lease is dropped.
    #[default]
    Range,
    /// Every address of the process, until the domain is closed. Remote rights are refused.
    WholeAddressSpace,
    /// The same with remote rights allowed: **a peer with the key reaches all of the process's
    /// memory**, its stacks and secrets included.
    ExposeWholeAddressSpace,
}

/// How to page on demand. The default requires it, of a range, for reliable connections.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct OdpOptions {
    /// What to do if the NIC cannot.
    pub policy: OdpPolicy,
    /// What the keys cover.
    pub scope: OdpScope,
    /// The kind of queue pair that will use the keys.
    pub transport: Transport,
    /// What it will do with them. If empty: the operation of each remote right, and else a
    /// receive if [`Access::LOCAL_WRITE`] is asked for, or a send if it is not.
    pub operations: OdpOperations,
}

impl OdpOptions {
    /// Sets [`policy`](field@Self::policy).
    #[must_use]
    pub fn policy(self, policy: OdpPolicy) -> Self {
        Self { policy, ..self }
    }

    /// Sets [`scope`](field@Self::scope).
    #[must_use]
    pub fn scope(self, scope: OdpScope) -> Self {
        Self { scope, ..self }
    }

    /// Sets [`transport`](field@Self::transport).
    #[must_use]
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    /// Sets [`operations`](field@Self::operations).
    #[must_use]
    pub fn operations(self, operations: OdpOperations) -> Self {
        Self { operations, ..self }
    }

    fn needed(&self, access: Access) -> OdpOperations {
        let mut remote = OdpOperations::empty();
        remote.set(OdpOperations::WRITE, access.contains(Access::REMOTE_WRITE));
        remote.set(OdpOperations::READ, access.contains(Access::REMOTE_READ));
        remote.set(
            OdpOperations::ATOMIC,
            access.contains(Access::REMOTE_ATOMIC),
        );
        match (self.operations.is_empty(), remote.is_empty()) {
            (false, _) => self.operations,
            (true, false) => remote,
            (true, true) if access.contains(Access::LOCAL_WRITE) => OdpOperations::RECEIVE,
            (true, true) => OdpOperations::SEND,
        }
    }

    /// What the NIC lacks, as the end of a sentence.
    fn missing(&self, offered: &OdpCapabilities, access: Access) -> Option<String> {
        let lacking = self.needed(access) - offered.operations(self.transport);
        let names: Vec<_> = lacking
            .iter_names()
            .map(|(name, _)| name.to_lowercase().replace('_', " "))
            .collect();
        if !offered.ranges {
            Some(String::new())
        } else if self.scope != OdpScope::Range && !offered.whole_address_space {
            Some(" of the whole address space".into())
        } else {
            (!names.is_empty()).then(|| format!(" for {} on {}", names.join(", "), self.transport))
        }
    }

    fn check(&self, addr: usize, len: usize, access: Access) -> Result<()> {
        let wrong = |what: &str, remedy| Err(Error::invalid(what).remedy(remedy));
        if !Access::all().contains(access) || !OdpOperations::all().contains(self.operations) {
            return wrong(
                "unknown flags are set",
                "use only the named rights and operations",
            );
        }
        if len > 0 && (addr == 0 || addr.checked_add(len).is_none()) {
            return wrong(
                "the range is null or wraps",
                "for all memory, use the scope of the whole address space",
            );
        }
        if self.scope == OdpScope::WholeAddressSpace && !Access::LOCAL_WRITE.contains(access) {
            let cause = "remote rights on the whole address space would expose all of this process's memory";
            return Err(Error::new(ErrorKind::InvalidInput, libc::EACCES, cause)
                .remedy("use the scope of a range, or opt in with the scope that exposes it"));
        }
        Ok(())
    }
}

/// Keys that page on demand, or under [`OdpPolicy::Prefer`] an ordinary lease in their place.
#[must_use = "the keys may stop working once the lease is dropped"]
pub struct OdpLease {
    keys: Keys,
    range: Range<usize>,
    access: Access,
    held: Held,
    /// Keeps the domain from closing.
    domain: Domain,
}

enum Held {
    /// The region of the whole address space belongs to the NIC, and an empty range has none.
    OnDemand {
        _region: Option<OdpMr>,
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
        match &self.held {
            Held::OnDemand { .. } => None,
            Held::Pinned { why, .. } => Some(why),
        }
    }

    /// Has the NIC map pages ahead of their use, to spare it the faults. Pinned keys need nothing.
    ///
    /// # Errors
    /// `EOPNOTSUPP` if the NIC cannot prefetch. The keys work all the same.
    pub fn prefetch(&self, addr: *const u8, len: usize, how: Prefetch) -> Result<()> {
        self.domain.inner.check_usable()?;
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
        match &self.held {
            Held::OnDemand { pd, .. } => {
                pd.prefetch(self.keys, addr.addr()..end, how.write, how.wait)
            }
            Held::Pinned { .. } => Ok(()),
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

fn unsupported(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, libc::EOPNOTSUPP, cause)
        .remedy("the policy `prefer` uses the pinning cache instead")
}

impl Domain {
    /// What a NIC can page on demand. It is asked once. A NIC that is not a verbs one can do nothing.
    pub fn odp_capabilities(&self, nic: Nic) -> Result<OdpCapabilities> {
        self.inner.check_usable()?;
        let verbs = self.inner.nics.get(nic.index())?.verbs.as_ref();
        verbs.map_or(Ok(OdpCapabilities::default()), |pd| pd.odp_capabilities())
    }

    /// Leases keys that pin nothing, and follow the mapping when it changes.
    ///
    /// A range is registered by each call, so hold its lease. The whole address space is registered
    /// once for each protection domain and set of rights; there, `addr` and `len` name the bytes to
    /// pin if the NIC cannot, and may be null and 0.
    ///
    /// ```
    /// use pinfold::{Access, OdpOptions, OdpPolicy};
    /// # let domain = pinfold::Domain::open(&pinfold::Config::default())?;
    /// # let ring = io_uring::IoUring::new(8)?;
    /// # let nic = domain.add_io_uring(&ring, 8)?;
    ///
    /// let buffer = vec![0u8; 8192];
    /// let options = OdpOptions::default().policy(OdpPolicy::Prefer);
    /// // SAFETY: no remote right is asked for.
    /// let lease = unsafe { domain.acquire_on_demand(nic, buffer.as_ptr(), 8192, Access::LOCAL_WRITE, &options) }?;
    /// if let Some(why) = lease.fallback() {
    ///     println!("pinned: {why}");
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Safety
    /// As for [`acquire_raw`](Self::acquire_raw), and remote rights also apply to all that is
    /// later mapped within the [`OdpScope`].
    pub unsafe fn acquire_on_demand(
        &self,
        nic: Nic,
        addr: *const u8,
        len: usize,
        access: Access,
        options: &OdpOptions,
    ) -> Result<OdpLease> {
        let start = addr.expose_provenance();
        let explain =
            |error: Error| error.context(format!("cannot page {len} bytes at {addr:p} on demand"));
        options.check(start, len, access).map_err(explain)?;
        let mut range = start..start + len;
        // SAFETY: the caller's promise.
        let (keys, held) = match unsafe { self.page_on_demand(nic, &range, access, options) } {
            Ok(made) if options.scope == OdpScope::Range => made,
            Ok(made) => {
                range = 0..usize::MAX;
                made
            }
            Err(why) if why.errno() == libc::EOPNOTSUPP && options.policy == OdpPolicy::Prefer => {
                // SAFETY: the caller's promise.
                let lease = unsafe { self.acquire_raw(nic, addr, len, access) }?;
                (lease.keys(), Held::Pinned { _lease: lease, why })
            }
            Err(error) => return Err(explain(error)),
        };
        Ok(OdpLease {
            keys,
            range,
            access: access.with_implied(),
            held,
            domain: self.clone(),
        })
    }

    /// # Safety
    /// As for `acquire_on_demand`.
    unsafe fn page_on_demand(
        &self,
        nic: Nic,
        range: &Range<usize>,
        access: Access,
        options: &OdpOptions,
    ) -> Result<(Keys, Held)> {
        let pd = self.verbs(nic)?;
        if let Some(missing) = options.missing(&pd.odp_capabilities()?, access) {
            return Err(unsupported(format!(
                "{} has no on-demand paging{missing}",
                pd.name()
            )));
        }
        // Such a key would be made, and fail at its first transfer.
        if !range.is_empty()
            && let Ok(memory) = hmem::classify(range.start)
            && memory.kind != Kind::System
            && !memory.flags.intersects(Flags::MANAGED | Flags::HOST_PINNED)
        {
            return Err(unsupported(format!(
                "{} memory has no on-demand paging",
                memory.kind
            )));
        }
        // SAFETY: the caller's promise, and `Held` drops the region before the protection domain.
        let (keys, _region) = unsafe {
            match options.scope {
                OdpScope::Range if range.is_empty() => (Keys::default(), None),
                OdpScope::Range => {
                    let register = || pd.register_on_demand(range.start, range.len(), access);
                    let region = self.inner.with_room(0, register)?;
                    (region.keys(), Some(region))
                }
                _ => (
                    self.inner.with_room(0, || pd.whole_address_space(access))?,
                    None,
                ),
            }
        };
        Ok((keys, Held::OnDemand { _region, pd }))
    }
}
