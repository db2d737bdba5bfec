//! On-demand paging: regions that pin nothing, and follow the page tables.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use super::{Avoid, OdpCapabilities, OdpMr, OdpOperations, Pd};
use crate::error::errno_of;
use crate::sys::fork::PerProcess;
use crate::sys::sync::lock;
use crate::sys::verbs::ffi::*;
use crate::sys::verbs::{Owned, inline};
use crate::{Access, Error, ErrorKind, Keys, Request, Result};

/// The regions of the whole address space, by protection domain and rights. One protection
/// domain may be lent to several domains, which then share them.
static SHARED: PerProcess<Mutex<ByPd>> = PerProcess::new();
type ByPd = BTreeMap<(usize, u32), Weak<OdpMr>>;

impl Pd {
    /// Asks the device the first time.
    pub(crate) fn odp_capabilities(&self) -> Result<OdpCapabilities> {
        let query = || {
            // SAFETY: the context is open.
            let attr = unsafe { inline::query_device_ex(self.context()) }
                .map_err(|error| Error::system(error, format!("cannot query {}", self.name())))?;
            let (general, by) = (attr.odp_caps.general_caps, attr.odp_caps.per_transport_caps);
            let has = |bits: ibv_odp_general_caps| general & u64::from(bits) == u64::from(bits);
            Ok(match has(IBV_ODP_SUPPORT) {
                true => OdpCapabilities {
                    ranges: true,
                    whole_address_space: has(IBV_ODP_SUPPORT_IMPLICIT),
                    operations: [
                        by.rc_odp_caps,
                        by.uc_odp_caps,
                        by.ud_odp_caps,
                        attr.xrc_odp_caps,
                    ]
                    .map(OdpOperations::from_bits_truncate),
                },
                false => OdpCapabilities::default(),
            })
        };
        self.paging.capabilities.get_or_init(query).clone()
    }

    /// # Safety
    /// The caller is entitled to expose whatever is mapped in the range while the region lasts,
    /// and drops it before `self`.
    pub(crate) unsafe fn register_on_demand(
        &self,
        addr: usize,
        len: usize,
        access: Access,
    ) -> Result<OdpMr> {
        let (request, flags) = (
            Request::host(addr, len, access),
            self.access_flags(access) | IBV_ACCESS_ON_DEMAND,
        );
        // SAFETY: the caller's promise, and the region is new and ours.
        unsafe {
            let register = |flags| {
                let mr = self.reg_mr(addr, len, flags);
                mr.map_err(|error| self.refusal("on-demand ibv_reg_mr", &request, &error))
            };
            let mr = self.published_keys().register(
                self,
                &(addr..addr + len),
                flags,
                Avoid::Released,
                register,
            )?;
            Ok(OdpMr(Owned::new(mr, self.verbs().ibv_dereg_mr)))
        }
    }

    /// The keys of the whole address space with these rights, which last as long as `self`.
    ///
    /// # Safety
    /// The caller is entitled to expose all of the process's memory with these rights.
    pub(crate) unsafe fn whole_address_space(&self, access: Access) -> Result<Keys> {
        let flags = self.access_flags(access);
        let mut whole = lock(&self.paging.whole);
        if let Some(mr) = whole.get(&flags) {
            return Ok(mr.keys());
        }
        let name = (self.as_ptr().addr(), flags);
        let mut shared = SHARED.lock();
        shared.retain(|_, mr| mr.strong_count() > 0);
        let mr = match shared.get(&name).and_then(Weak::upgrade) {
            Some(mr) => mr,
            // SAFETY: the caller's promise. Only `Pd`s of this protection domain hold the region,
            // each in a field that is dropped before the protection domain is.
            None => Arc::new(unsafe { self.register_on_demand(0, usize::MAX, access) }?),
        };
        shared.insert(name, Arc::downgrade(&mr));
        Ok(whole.entry(flags).or_insert(mr).keys())
    }

    /// Lets go of the whole address space, so that the owner may free the protection domain.
    pub(crate) fn release_whole_address_space(&self) {
        // Deregistering may log, which runs the caller's code: drop the regions outside the lock.
        let regions = std::mem::take(&mut *lock(&self.paging.whole));
        drop(regions);
    }

    /// Has the NIC map pages of an on-demand region ahead of their use.
    pub(crate) fn prefetch(
        &self,
        keys: Keys,
        range: Range<usize>,
        write: bool,
        wait: bool,
    ) -> Result<()> {
        /// A request's length has 32 bits.
        const STEP: usize = 1 << 30;
        let advice = match write {
            true => IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE,
            false => IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH,
        };
        let flags = if wait {
            IB_UVERBS_ADVISE_MR_FLAG_FLUSH
        } else {
            0
        };
        range.clone().step_by(STEP).try_for_each(|addr| {
            let length = (range.end - addr).min(STEP) as u32;
            let part = ibv_sge {
                addr: addr as u64,
                length,
                lkey: keys.lkey as u32,
            };
            // SAFETY: the protection domain is live, and advice changes no bytes.
            unsafe { inline::advise_mr(self.as_ptr(), advice, flags, part) }.map_err(|error| {
                let cause = format!(
                    "{} cannot prefetch {length} bytes at {addr:#x}",
                    self.name()
                );
                match errno_of(&error) {
                    errno @ (libc::EOPNOTSUPP | libc::EPROTONOSUPPORT) => {
                        Error::new(ErrorKind::Unavailable, errno, cause)
                            .remedy("go on without: it faults the pages in when it needs them")
                    }
                    libc::EFAULT => Error::new(ErrorKind::BadMemory, libc::EFAULT, cause)
                        .remedy("the range must be mapped, with the rights asked for"),
                    _ => Error::system(error, cause),
                }
            })
        })
    }
}
