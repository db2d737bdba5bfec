//! The ways to ask for a lease, and the hits that need no lock.

use std::ptr;

use super::plan::{Ask, Purpose};
use super::{Domain, Inner, Lease, Nic};
use crate::cache::Wanted;
use crate::hmem::Kind;
use crate::{Access, Result};

#[inline(always)]
fn wanted(nic: Nic, addr: *const u8, len: usize, access: Access) -> Wanted {
    Wanted {
        nic: nic.index(),
        addr: addr.expose_provenance(),
        len,
        rights: access.bits(),
    }
}

impl Inner {
    #[inline(always)]
    pub(crate) fn hit(&self, wanted: Wanted) -> Option<Lease> {
        Some(Lease::shared(wanted.nic, self.cache.hit(wanted)?))
    }

    #[inline(always)]
    pub(crate) fn search(&self, wanted: Wanted) -> Option<Lease> {
        let found = self.cache.search(wanted, |hold| self.passes_probe(hold));
        if self.cache.is_unsettled() && !self.is_inherited() {
            self.inbox.ring();
        }
        Some(Lease::shared(wanted.nic, found?))
    }

    /// All of an acquire but [`Self::hit`]. The arguments are apart so that they stay in registers.
    #[inline(never)]
    fn acquire(
        &self,
        nic: u32,
        addr: usize,
        len: usize,
        rights: u32,
        hint: Option<Kind>,
    ) -> Result<Lease> {
        match self.search(Wanted {
            nic,
            addr,
            len,
            rights,
        }) {
            Some(lease) => Ok(lease),
            None => self.acquire_missing(
                Wanted {
                    nic,
                    addr,
                    len,
                    rights,
                },
                hint,
            ),
        }
    }

    /// The rest of an acquire, once [`Self::search`] has failed.
    #[inline(never)]
    pub(crate) fn acquire_missing(&self, wanted: Wanted, hint: Option<Kind>) -> Result<Lease> {
        self.miss(Ask::new(wanted, Purpose::Cache).hinted(hint))
    }

    #[inline(never)]
    fn try_harder(&self, wanted: Wanted) -> Option<Lease> {
        self.search(wanted).or_else(|| {
            // This thread may lack a slot, or an unrelated change may be waiting in the inbox.
            self.check_usable().ok()?;
            let mut cache = self.cache.try_lock()?;
            self.free_slot(&mut cache).ok()?;
            if !self.inbox.is_quiet() {
                self.apply_changes(&mut cache);
                self.inbox.ring();
            }
            drop(cache);
            self.search(wanted)
        })
    }
}

impl Domain {
    /// Leases keys with which a NIC can read the items of `memory`, as for a send.
    #[inline]
    pub fn acquire_slice<T>(&self, nic: Nic, memory: &[T]) -> Result<Lease> {
        let (addr, len) = (memory.as_ptr().cast(), size_of_val(memory));
        // SAFETY: no remote right is asked for.
        unsafe { self.acquire_raw(nic, addr, len, Access::LOCAL_READ) }
    }

    /// Leases keys with which a NIC can read and write the items of `memory`, as for a receive.
    #[inline]
    pub fn acquire_slice_mut<T>(&self, nic: Nic, memory: &mut [T]) -> Result<Lease> {
        let (addr, len) = (memory.as_mut_ptr().cast(), size_of_val(memory));
        // SAFETY: no remote right is asked for.
        unsafe { self.acquire_raw(nic, addr, len, Access::LOCAL_WRITE) }
    }

    /// Leases keys with which a NIC can read the value itself, and nothing that it points at.
    #[deprecated = "given a `&Vec` or a `&Box` it leases the pointer, not the items: use `acquire_slice`"]
    #[inline]
    pub fn acquire<T: ?Sized>(&self, nic: Nic, memory: &T) -> Result<Lease> {
        let addr = ptr::from_ref(memory).cast();
        // SAFETY: no remote right is asked for.
        unsafe { self.acquire_raw(nic, addr, size_of_val(memory), Access::LOCAL_READ) }
    }

    /// As [`acquire`](Self::acquire), for a NIC that also writes.
    #[deprecated = "given a `&mut Vec` or a `&mut Box` it leases the pointer, not the items: use `acquire_slice_mut`"]
    #[inline]
    pub fn acquire_mut<T: ?Sized>(&self, nic: Nic, memory: &mut T) -> Result<Lease> {
        let len = size_of_val(memory);
        // SAFETY: no remote right is asked for.
        unsafe { self.acquire_raw(nic, ptr::from_mut(memory).cast(), len, Access::LOCAL_WRITE) }
    }

    /// As `acquire_raw`, for a safe call that moves bytes through the keys: they never rest on a
    /// promise that safe code can break, such as that of the `manual` watch.
    ///
    /// # Safety
    /// As for `acquire_raw`.
    pub(crate) unsafe fn acquire_verified(
        &self,
        nic: Nic,
        addr: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Lease> {
        let trusts_caller = match self.watch() {
            crate::Watch::Manual => true,
            crate::Watch::Uffd => !self.inner.settings.uffd_probe,
            _ => false,
        };
        // SAFETY: the caller's promise.
        unsafe {
            match trusts_caller {
                true => self.acquire_exact(nic, addr, len, access),
                false => self.acquire_raw(nic, addr, len, access),
            }
        }
    }

    /// Leases keys for any range of host or device memory, with any rights.
    ///
    /// # Safety
    /// Remote rights apply to every byte of the pages that the range touches, on any of the
    /// domain's NICs, and stay in the cache after the lease is dropped. Until the range is
    /// invalidated and its leases are gone, peers must not use them against Rust's aliasing rules.
    #[inline(always)]
    pub unsafe fn acquire_raw(
        &self,
        nic: Nic,
        addr: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Lease> {
        let wanted = wanted(nic, addr, len, access);
        match self.inner.hit(wanted) {
            Some(lease) => Ok(lease),
            None => {
                std::hint::cold_path();
                let slow = self
                    .inner
                    .acquire(wanted.nic, wanted.addr, len, wanted.rights, None);
                Ok(slow?.into_registers())
            }
        }
    }

    /// As [`acquire_raw`](Self::acquire_raw), when the caller knows the kind of memory.
    ///
    /// # Safety
    /// As for `acquire_raw`.
    pub unsafe fn acquire_kind(
        &self,
        nic: Nic,
        kind: Kind,
        addr: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Lease> {
        let wanted = wanted(nic, addr, len, access);
        let miss = || {
            self.inner
                .acquire(wanted.nic, wanted.addr, len, wanted.rights, Some(kind))
        };
        self.inner.hit(wanted).map_or_else(miss, Ok)
    }

    /// A lease if the keys are in the cache now. It never registers, and never waits for a thread.
    ///
    /// `None` also answers bad arguments; `acquire_raw` will say what is wrong with them.
    ///
    /// # Safety
    /// As for [`acquire_raw`](Self::acquire_raw).
    #[inline]
    pub unsafe fn try_acquire(
        &self,
        nic: Nic,
        addr: *const u8,
        len: usize,
        access: Access,
    ) -> Option<Lease> {
        let wanted = wanted(nic, addr, len, access);
        if len == 0 {
            return self.inner.miss(Ask::new(wanted, Purpose::Cache)).ok();
        }
        self.inner
            .hit(wanted)
            .or_else(|| self.inner.try_harder(wanted))
    }

    /// Leases keys for exactly these bytes. They bypass the cache, and die when the lease is dropped.
    ///
    /// # Safety
    /// Until then, peers must not use remote rights against Rust's aliasing rules.
    pub unsafe fn acquire_exact(
        &self,
        nic: Nic,
        addr: *const u8,
        len: usize,
        access: Access,
    ) -> Result<Lease> {
        self.inner
            .miss(Ask::new(wanted(nic, addr, len, access), Purpose::Exact))
    }
}
