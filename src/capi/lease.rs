//! `struct pinfold_lease`.

use std::ffi::{c_int, c_void};
use std::{mem, ptr};

use super::boundary::{call, call_quickly, input, null, open_file, output};
use super::domain::{borrow, pinfold_domain};
use super::sized::{Growable, write_sized};
use crate::cache::Query;
use crate::store::{self, Miss, Purpose, Store};
use crate::{Access, Domain, Keys, Lease, Nic, Result};

/// What a NIC may do with memory, beside reading it locally.
#[repr(C)]
pub enum pinfold_access {
    /// The NIC may write it: a receive, or the target of a read.
    PINFOLD_LOCAL_WRITE = 1,
    /// Peers may write it. Implies `PINFOLD_LOCAL_WRITE`.
    PINFOLD_REMOTE_WRITE = 2,
    /// Peers may read it.
    PINFOLD_REMOTE_READ = 4,
    /// Peers may run atomics on it. Implies `PINFOLD_LOCAL_WRITE`.
    PINFOLD_REMOTE_ATOMIC = 8,
    /// Not a right: the NIC may reorder its PCIe writes. Such keys serve only leases that ask for it.
    PINFOLD_RELAXED_ORDERING = 32,
}

const _: () = {
    assert!(pinfold_access::PINFOLD_LOCAL_WRITE as u32 == Access::LOCAL_WRITE.bits());
    assert!(pinfold_access::PINFOLD_REMOTE_WRITE as u32 == Access::REMOTE_WRITE.bits());
    assert!(pinfold_access::PINFOLD_REMOTE_READ as u32 == Access::REMOTE_READ.bits());
    assert!(pinfold_access::PINFOLD_REMOTE_ATOMIC as u32 == Access::REMOTE_ATOMIC.bits());
    assert!(pinfold_access::PINFOLD_RELAXED_ORDERING as u32 == Access::RELAXED_ORDERING.bits());
};

/// One NIC's keys. They address memory by its virtual address, and a dma-buf by offset.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct pinfold_keys {
    /// For this process's own work requests. For an io_uring, the fixed buffer's index.
    pub lkey: u64,
    /// For peers.
    pub rkey: u64,
}

impl From<Keys> for pinfold_keys {
    fn from(Keys { lkey, rkey }: Keys) -> Self {
        Self { lkey, rkey }
    }
}

/// Keys that work until released, whatever happens to the mapping or the cache.
/// The caller owns the storage, and may move it, also to another thread.
#[repr(C)]
pub struct pinfold_lease {
    /// For the NIC that it was acquired on.
    pub keys: pinfold_keys,
    /// The library's.
    pub opaque: [*mut c_void; 2],
}

const _: () = assert!(size_of::<pinfold_lease>() == size_of::<Lease>());

/// Runs the body of a function that fills in a lease.
///
/// # Safety
/// `domain` is null or open, and `lease` is null or writable.
#[inline]
pub(super) unsafe fn lend(
    domain: *mut pinfold_domain,
    lease: *mut pinfold_lease,
    acquire: impl FnOnce(&Domain) -> Result<Lease>,
) -> c_int {
    // SAFETY: the caller's promise; the two lease types have one layout.
    call(|| unsafe {
        output(lease.cast::<Lease>(), "lease")?.write(acquire(&*borrow(domain)?)?);
        Ok(())
    })
}

/// Leases keys for a range of host or device memory. `access` is 0, for a NIC that only reads
/// it, or a mask of `PINFOLD_LOCAL_WRITE` and the like. An empty range gets zero keys.
/// Remote rights apply to whole pages, and stay in the cache after the release.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_acquire(
    domain: *mut pinfold_domain,
    nic: u32,
    addr: *const c_void,
    len: usize,
    access: u32,
    lease: *mut pinfold_lease,
) -> c_int {
    let query = Query {
        nic,
        addr: addr.expose_provenance(),
        len,
        rights: access,
    };
    // SAFETY: the header's contract. A hit cannot panic.
    unsafe {
        if let Some(store) = domain.cast::<Store>().as_ref()
            && !lease.is_null()
            && let Some(hit) = store::hit(store, query)
        {
            lease.cast::<Lease>().write(hit);
            return 0;
        }
        acquire_slowly(domain, nic, addr, len, access, lease)
    }
}

/// Has the signature of `pinfold_acquire`, so that it is reached by a jump.
#[inline(never)]
unsafe extern "C" fn acquire_slowly(
    domain: *mut pinfold_domain,
    nic: u32,
    addr: *const c_void,
    len: usize,
    access: u32,
    lease: *mut pinfold_lease,
) -> c_int {
    // SAFETY: the header's contract.
    call_quickly(|| unsafe {
        let store = input(domain.cast::<Store>(), "domain")?;
        let lease = output(lease.cast::<Lease>(), "lease")?;
        let query = || Query {
            nic,
            addr: addr.expose_provenance(),
            len,
            rights: access,
        };
        match store::search(store, query()) {
            Some(hit) => lease.write(hit),
            None => lease.write(store::miss(store, Miss::new(query(), Purpose::Cache))?),
        };
        Ok(())
    })
}

/// As `pinfold_acquire`, but it never registers or waits: if the keys are not in the cache now it
/// gives -EAGAIN, and leaves `pinfold_last_error` alone. A bad range or NIC is such a miss too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_try_acquire(
    domain: *mut pinfold_domain,
    nic: u32,
    addr: *const c_void,
    len: usize,
    access: u32,
    lease: *mut pinfold_lease,
) -> c_int {
    let mut missed = false;
    // SAFETY: the header's contract.
    let status = call_quickly(|| unsafe {
        let lease = output(lease.cast::<Lease>(), "lease")?;
        let hit = borrow(domain)?.try_acquire(
            Nic::new(nic),
            addr.cast(),
            len,
            Access::from_bits_retain(access),
        );
        missed = hit.map(|hit| lease.write(hit)).is_none();
        Ok(())
    });
    if missed { -libc::EAGAIN } else { status }
}

/// As `pinfold_acquire`, for exactly these bytes. The keys bypass the cache, and die at release.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_acquire_exact(
    domain: *mut pinfold_domain,
    nic: u32,
    addr: *const c_void,
    len: usize,
    access: u32,
    lease: *mut pinfold_lease,
) -> c_int {
    let (nic, access) = (Nic::new(nic), Access::from_bits_retain(access));
    // SAFETY: the header's contract.
    unsafe {
        lend(domain, lease, |domain| {
            domain.acquire_exact(nic, addr.cast(), len, access)
        })
    }
}

/// As `pinfold_acquire`, but the remote key covers exactly these bytes, and is dead when the release
/// returns. It is a memory window over a cached region, or else (see `pinfold_nic_has_windows`) costs
/// a registration. With no remote right it is 0. `pinfold_lease_keys` gives no other NIC's keys.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_acquire_revocable(
    domain: *mut pinfold_domain,
    nic: u32,
    addr: *const c_void,
    len: usize,
    access: u32,
    lease: *mut pinfold_lease,
) -> c_int {
    let (nic, access) = (Nic::new(nic), Access::from_bits_retain(access));
    // SAFETY: the header's contract.
    unsafe {
        lend(domain, lease, |domain| {
            domain.acquire_revocable(nic, addr.cast(), len, access)
        })
    }
}

/// Sets `*has` to 1 if a NIC can bind memory windows now, else to 0. The first call for a device
/// tries one, which takes some milliseconds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_nic_has_windows(
    domain: *mut pinfold_domain,
    nic: u32,
    has: *mut u32,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        output(has, "has")?.write(borrow(domain)?.has_windows(Nic::new(nic))?.into());
        Ok(())
    })
}

/// Leases keys for bytes of a dma-buf, which they address by offset. The caller keeps `fd`. The
/// cache keeps the buffer alive until it is evicted or passed to `pinfold_invalidate_dmabuf`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_acquire_dmabuf(
    domain: *mut pinfold_domain,
    nic: u32,
    fd: c_int,
    offset: usize,
    len: usize,
    access: u32,
    lease: *mut pinfold_lease,
) -> c_int {
    let (nic, access) = (Nic::new(nic), Access::from_bits_retain(access));
    // SAFETY: the header's contract.
    unsafe {
        lend(domain, lease, |domain| {
            domain.acquire_dmabuf(nic, open_file(fd)?, offset, len, access)
        })
    }
}

/// Ends a lease, on any thread, and clears it: a second release does nothing, nor does NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_release(lease: *mut pinfold_lease) {
    if !lease.is_null() {
        // SAFETY: the header's contract; zero bytes are a released lease.
        drop(unsafe { ptr::replace(lease.cast::<Lease>(), mem::zeroed()) });
    }
}

/// Gives another NIC's keys for a lease's bytes, and registers them there if need be. They work
/// until the release. Gives -ESTALE if the pages behind those bytes are known to have changed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_lease_keys(
    lease: *const pinfold_lease,
    other_nic: u32,
    keys: *mut pinfold_keys,
) -> c_int {
    // SAFETY: the header's contract.
    call_quickly(|| unsafe {
        output(keys, "keys")?.write(
            input(lease.cast::<Lease>(), "lease")?
                .keys_for(Nic::new(other_nic))?
                .into(),
        );
        Ok(())
    })
}

/// Makes one more lease with the same keys, which work until both are released. It registers nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_lease_clone(
    lease: *const pinfold_lease,
    clone: *mut pinfold_lease,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        output(clone.cast::<Lease>(), "clone")?
            .write(input(lease.cast::<Lease>(), "lease")?.try_clone()?);
        Ok(())
    })
}

/// Gives 1 if a lease's keys are known to reach the pages that are mapped at its bytes now. Gives 0
/// if those have changed or are not watched, and for a lease that is released, inherited or NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_lease_is_current(lease: *const pinfold_lease) -> c_int {
    let mut is_current = false;
    call_quickly(|| {
        // SAFETY: the header's contract.
        is_current = unsafe { lease.cast::<Lease>().as_ref() }.is_some_and(Lease::is_current);
        Ok(())
    });
    is_current.into()
}

/// What a lease's keys are good for. All is zero for an empty range.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pinfold_lease_info {
    /// sizeof this struct, set by the caller.
    pub size: usize,
    /// The first byte that they cover, at or before the one asked for.
    pub addr: *mut c_void,
    /// How many bytes they cover.
    pub len: usize,
    /// The registrar's cookie: for a verbs NIC its `struct ibv_mr *`, or NULL if the module made
    /// the MR. The library owns it.
    pub cookie: *mut c_void,
    /// The NIC that it was acquired on.
    pub nic: u32,
    /// Their rights.
    pub access: u32,
}

// SAFETY: it starts with its size, and holds only numbers and raw pointers.
unsafe impl Growable for pinfold_lease_info {}

/// Describes a lease. It takes no lock.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_lease_query(
    lease: *const pinfold_lease,
    info: *mut pinfold_lease_info,
) -> c_int {
    call_quickly(|| {
        // SAFETY: the header's contract.
        let lease = unsafe { lease.cast::<Lease>().as_ref() }.ok_or_else(|| null("lease"))?;
        let range = lease.range();
        if range.is_empty() {
            lease.check_empty()?;
        }
        let described = pinfold_lease_info {
            size: 0,
            addr: range.start as *mut c_void,
            len: range.len(),
            cookie: lease.cookie() as *mut c_void,
            nic: lease.nic().map_or(0, Nic::index),
            access: lease.access().bits(),
        };
        // SAFETY: the header's contract.
        unsafe { write_sized(info, "info", &described) }
    })
}
