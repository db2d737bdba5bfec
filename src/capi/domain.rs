//! `pinfold_domain`.

use std::ffi::{c_char, c_int, c_void};
use std::mem::ManuallyDrop;

use super::boundary::{call, call_quickly, null, open_file, output, text};
use super::config::{PINFOLD_WATCH_DEFAULT, WATCHES, pinfold_config};
use super::sized::read_optional;
use crate::{Domain, NicOptions, Result};

/// A cache of registrations, and the NICs that they are made with.
pub struct pinfold_domain;

/// `struct ibv_pd` of libibverbs.
pub struct ibv_pd;

/// The Rust domain behind a handle.
///
/// # Safety
/// `domain` is null, or from `pinfold_domain_open` and not closed while the result is used.
pub(super) unsafe fn borrow(domain: *const pinfold_domain) -> Result<ManuallyDrop<Domain>> {
    if domain.is_null() {
        return Err(null("domain"));
    }
    // SAFETY: the caller's promise.
    Ok(ManuallyDrop::new(unsafe {
        Domain::from_raw(domain.cast())
    }))
}

/// Opens a domain with no NICs. `config` may be NULL. The caller owns `*domain` until it closes it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_domain_open(
    config: *const pinfold_config,
    domain: *mut *mut pinfold_domain,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let domain = output(domain, "domain")?;
        let config = read_optional(config, "config")?.to_rust()?;
        domain.write(Domain::open(&config)?.into_raw().cast_mut().cast());
        Ok(())
    })
}

/// Deregisters everything and frees the domain; no callback runs after it returns.
/// Gives -EBUSY, and changes nothing, while a lease or anything else made from it is out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_domain_close(domain: *mut pinfold_domain) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        let domain = unsafe { borrow(domain) }?;
        domain
            .close()
            .map(|()| drop(ManuallyDrop::into_inner(domain)))
    })
}

/// Adds the caller's protection domain as a NIC. The caller keeps `pd` until the domain is closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_domain_add_pd(
    domain: *mut pinfold_domain,
    pd: *mut ibv_pd,
    nic: *mut u32,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        output(nic, "nic")?.write(
            borrow(domain)?
                .add_pd(pd.cast(), &NicOptions::default())?
                .index(),
        );
        Ok(())
    })
}

/// Adds an io_uring as a NIC, and gives it a table of 1 to 16384 fixed buffers. A lease's `lkey` is
/// its buffer's index. The ring must have no such table yet, and not be `IORING_SETUP_SINGLE_ISSUER`.
/// The caller keeps `ring_fd`; the domain has its own copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_domain_add_io_uring(
    domain: *mut pinfold_domain,
    ring_fd: c_int,
    buffers: u32,
    nic: *mut u32,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        output(nic, "nic")?.write(borrow(domain)?.add_io_uring(&ring_fd, buffers)?.index());
        Ok(())
    })
}

/// Gives the `PINFOLD_WATCH_*` in use. Unless `why` is NULL, it gets the reasons why better watches
/// were passed over, a line each, cut to `why_len` bytes with their NUL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_domain_watch(
    domain: *mut pinfold_domain,
    watch: *mut u32,
    why: *mut c_char,
    why_len: usize,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let domain = borrow(domain)?;
        let found = WATCHES.iter().find(|(_, watch)| *watch == domain.watch());
        output(watch, "watch")?.write(found.map_or(PINFOLD_WATCH_DEFAULT, |&(number, _)| number));
        if !why.is_null() && why_len > 0 {
            let lines: Vec<_> = domain
                .watches_passed_over()
                .iter()
                .map(|(watch, error)| format!("{watch}: {error}"))
                .collect();
            let lines = lines.join("\n");
            let len = lines.len().min(why_len - 1);
            why.copy_from_nonoverlapping(lines.as_ptr().cast(), len);
            why.add(len).write(0);
        }
        Ok(())
    })
}

/// Stops new leases from getting the keys of any region that overlaps this range, and deregisters
/// the idle ones. Under the manual watch, call it for every change to the pages behind an address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_invalidate(
    domain: *mut pinfold_domain,
    addr: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe { borrow(domain) }?.invalidate(addr.cast(), len))
}

/// As `pinfold_invalidate`, for a hook inside munmap or an allocator. It takes effect at once, but
/// never allocates or runs a callback: pinfold's own thread deregisters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_invalidate_deferred(
    domain: *mut pinfold_domain,
    addr: *const c_void,
    len: usize,
) -> c_int {
    call_quickly(|| {
        // SAFETY: the header's contract.
        unsafe { borrow(domain) }.map(|domain| domain.invalidate_deferred(addr.cast(), len))
    })
}

/// Drops a dma-buf from the cache, so that closing it frees it. Held leases keep working.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_invalidate_dmabuf(
    domain: *mut pinfold_domain,
    fd: c_int,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe { borrow(domain)?.invalidate_dmabuf(open_file(fd)?) })
}

/// Empties the cache. Held regions go at their last release; pre-registered ones stay.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_flush(domain: *mut pinfold_domain) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe { borrow(domain) }?.flush())
}

/// Deregisters idle regions, the least recently used first, until `bytes` are unpinned or none is
/// left. `evicted`, unless NULL, gets how many bytes were.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_evict(
    domain: *mut pinfold_domain,
    bytes: u64,
    evicted: *mut u64,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let done = borrow(domain)?.evict(bytes)?;
        if !evicted.is_null() {
            evicted.write(done);
        }
        Ok(())
    })
}

/// Reads a counter: hits, misses, uncached, evictions, invalidations, registrations,
/// kernel_registrations, regions, pinned_bytes, registered_bytes, leases, max_bytes, max_regions,
/// stale_regions, or such as "nic0.registrations". Gives -ENOENT for any other name.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_stat(
    domain: *mut pinfold_domain,
    name: *const c_char,
    value: *mut u64,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        output(value, "value")?.write(borrow(domain)?.stat(&text(name, "name")?)?);
        Ok(())
    })
}
