//! On-demand paging: keys that pin nothing and never go stale.

mod lease;
mod options;

use std::fmt;
use std::ops::Range;

use self::lease::Kept;
pub use self::lease::{OdpLease, Prefetch};
pub use self::options::{OdpOptions, OdpPolicy, OdpScope};
use super::handle::Domain;
use crate::hmem::{self, Flags, Kind};
use crate::store::with_room;
use crate::{Access, Error, ErrorKind, Keys, Nic, OdpCapabilities, Result};

fn unsupported(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Unavailable, libc::EOPNOTSUPP, cause)
        .remedy("the policy `prefer` uses the pinning cache instead")
}

impl Domain {
    /// What a NIC can page on demand. It is asked once. A NIC that is not a verbs one can do nothing.
    pub fn odp_capabilities(&self, nic: Nic) -> Result<OdpCapabilities> {
        self.check_usable()?;
        let entry = self.store().nics().get(nic.index())?;
        entry
            .pd()
            .map_or(Ok(OdpCapabilities::default()), |pd| pd.odp_capabilities())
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
        let explain = |error: Error| {
            error.context(format_args!(
                "cannot page {len} bytes at {addr:p} on demand"
            ))
        };
        options.check(start, len, access).map_err(explain)?;
        let mut range = start..start + len;
        // SAFETY: the caller's promise.
        let (keys, kept) = match unsafe { self.page_on_demand(nic, &range, access, options) } {
            Ok(made) if options.scope == OdpScope::Range => made,
            Ok(made) => {
                range = 0..usize::MAX;
                made
            }
            Err(why) if why.errno() == libc::EOPNOTSUPP && options.policy == OdpPolicy::Prefer => {
                // SAFETY: the caller's promise.
                let lease = unsafe { self.acquire_raw(nic, addr, len, access) }?;
                (lease.keys(), Kept::Pinned { _lease: lease, why })
            }
            Err(error) => return Err(explain(error)),
        };
        Ok(OdpLease {
            keys,
            range,
            access: access.with_implied(),
            kept,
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
    ) -> Result<(Keys, Kept)> {
        let pd = self.verbs(nic)?;
        if let Some(missing) = options.missing(&pd.odp_capabilities()?, access) {
            return Err(unsupported(format!(
                "{} has no on-demand paging{missing}",
                pd.name()
            )));
        }
        // Such a key would be made, and fail at its first transfer.
        if !range.is_empty()
            && let Ok(memory) = hmem::classify_for_transfer(range.start)
            && memory.kind != Kind::System
            && !memory.flags.intersects(Flags::MANAGED | Flags::HOST_PINNED)
        {
            return Err(unsupported(format!(
                "{} memory has no on-demand paging",
                memory.kind
            )));
        }
        // SAFETY: the caller's promise, and `Kept` drops the region before the protection domain.
        let (keys, region) = unsafe {
            match options.scope {
                OdpScope::Range if range.is_empty() => (Keys::default(), None),
                OdpScope::Range => {
                    let register = || pd.register_on_demand(range.start, range.len(), access);
                    let region = with_room(self.store(), 0, register)?;
                    (region.keys(), Some(region))
                }
                _ => (
                    with_room(self.store(), 0, || pd.whole_address_space(access))?,
                    None,
                ),
            }
        };
        Ok((keys, Kept::OnDemand { region, pd }))
    }
}
