//! `pinfold_domain`.

use std::ffi::{c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::os::fd::BorrowedFd;

use super::boundary::{Context, Growable, call, null, output, read_sized, text};
use super::lease::pinfold_keys;
use crate::{Config, Domain, Error, ErrorKind, NicOptions, Result, Watch};

/// A cache of registrations, and the NICs that they are made with.
pub struct pinfold_domain;

/// `struct ibv_pd` of libibverbs.
pub struct ibv_pd;

/// Take the watch from `PINFOLD_WATCH`, else as `PINFOLD_WATCH_AUTO`.
pub const PINFOLD_WATCH_DEFAULT: u32 = 0;
/// The first that works of module, uffd and none.
pub const PINFOLD_WATCH_AUTO: u32 = 1;
/// The kernel module.
pub const PINFOLD_WATCH_MODULE: u32 = 2;
/// userfaultfd.
pub const PINFOLD_WATCH_UFFD: u32 = 3;
/// The caller reports every change with `pinfold_invalidate`.
pub const PINFOLD_WATCH_MANUAL: u32 = 4;
/// Nothing is watched, so only pre-registered and device memory is cached.
pub const PINFOLD_WATCH_NONE: u32 = 5;

const WATCHES: [(u32, Watch); 5] = [
    (PINFOLD_WATCH_AUTO, Watch::Auto),
    (PINFOLD_WATCH_MODULE, Watch::Module),
    (PINFOLD_WATCH_UFFD, Watch::Uffd),
    (PINFOLD_WATCH_MANUAL, Watch::Manual),
    (PINFOLD_WATCH_NONE, Watch::None),
];

/// A domain's settings. A field left zero comes from its `PINFOLD_*` variable, else a default.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pinfold_config {
    /// sizeof this struct.
    pub size: usize,
    /// Idle regions are evicted past this many bytes. `UINT64_MAX` is no limit.
    pub max_bytes: u64,
    /// Idle regions are evicted past this many. `UINT64_MAX` is no limit.
    pub max_regions: u64,
    /// Any settings as text, such as "max_bytes=64M, uffd_probe=off". They are applied last.
    pub settings: *const c_char,
    /// A `PINFOLD_WATCH_*`.
    pub watch: u32,
    /// Zero.
    pub reserved: u32,
}

// SAFETY: it starts with its size, and holds only numbers and a raw pointer.
unsafe impl Growable for pinfold_config {}

impl pinfold_config {
    unsafe fn to_rust(self) -> Result<Config> {
        let watch = WATCHES
            .iter()
            .find(|(number, _)| *number == self.watch)
            .map(|&(_, watch)| watch);
        if self.reserved != 0 || watch.is_none() && self.watch != PINFOLD_WATCH_DEFAULT {
            return Err(Error::invalid(format!(
                "`config` has watch {} and reserved {}",
                self.watch, self.reserved
            ))
            .remedy("zero the struct first, and use a PINFOLD_WATCH_* value"));
        }
        let mut config = Config {
            watch,
            max_bytes: Some(self.max_bytes).filter(|&limit| limit != 0),
            max_regions: Some(self.max_regions).filter(|&limit| limit != 0),
            ..Config::default()
        };
        // SAFETY: the header asks for null or a C string.
        let settings = unsafe { text(self.settings, "settings") }.unwrap_or_default();
        for setting in settings
            .split([',', ';', '\n'])
            .filter(|setting| !setting.trim().is_empty())
        {
            let (name, value) = setting.split_once('=').ok_or_else(|| {
                Error::invalid(format!("the setting {setting:?} has no value"))
                    .remedy("write name=value, with commas between")
            })?;
            config.set(name, value)?;
        }
        Ok(config)
    }
}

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

/// # Safety
/// The caller keeps `fd` open for `'a`.
pub(super) unsafe fn descriptor<'a>(fd: c_int) -> Result<BorrowedFd<'a>> {
    if fd < 0 {
        return Err(Error::new(
            ErrorKind::InvalidInput,
            libc::EBADF,
            format!("{fd} is not a descriptor"),
        )
        .remedy("pass an open one"));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { BorrowedFd::borrow_raw(fd) })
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
        let config = if config.is_null() {
            Config::default()
        } else {
            read_sized(config, "config")?.to_rust()?
        };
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
    // SAFETY: the header's contract.
    call(|| unsafe { borrow(domain) }.map(|domain| domain.invalidate_deferred(addr.cast(), len)))
}

/// Drops a dma-buf from the cache, so that closing it frees it. Held leases keep working.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_invalidate_dmabuf(
    domain: *mut pinfold_domain,
    fd: c_int,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe { borrow(domain)?.invalidate_dmabuf(descriptor(fd)?) })
}

/// Empties the cache. Held regions go at their last release; pre-registered ones stay.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_flush(domain: *mut pinfold_domain) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe { borrow(domain) }?.flush())
}

/// Reads a counter: hits, misses, uncached, evictions, invalidations, registrations,
/// kernel_registrations, regions, pinned_bytes, registered_bytes, leases, max_bytes, max_regions,
/// or such as "nic0.registrations". Gives -ENOENT for any other name.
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

/// A key that is about to stop working.
#[repr(C)]
pub struct pinfold_dead_key {
    /// sizeof this struct in the library.
    pub size: usize,
    /// The keys.
    pub keys: pinfold_keys,
    /// The registrar's handle for them.
    pub cookie: *mut c_void,
    /// The first byte that they covered.
    pub addr: *mut c_void,
    /// How many bytes they covered.
    pub len: usize,
    /// Their NIC.
    pub nic: u32,
}

/// Calls `callback` for each key just before it is deregistered, on any thread, until the domain is
/// closed. `key` lasts for the call. The callback may allocate and free, but not close the domain.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_domain_on_key_death(
    domain: *mut pinfold_domain,
    callback: Option<unsafe extern "C" fn(ctx: *mut c_void, key: *const pinfold_dead_key)>,
    ctx: *mut c_void,
) -> c_int {
    call(|| {
        let (callback, context) = (callback.ok_or_else(|| null("callback"))?, Context::new(ctx));
        // SAFETY: the header's contract.
        unsafe { borrow(domain) }?.on_key_death(move |dead| {
            let key = pinfold_dead_key {
                size: size_of::<pinfold_dead_key>(),
                keys: dead.keys.into(),
                cookie: dead.cookie as *mut c_void,
                addr: dead.range.start as *mut c_void,
                len: dead.range.len(),
                nic: dead.nic.index(),
            };
            // SAFETY: the header's contract.
            unsafe { callback(context.get(), &key) }
        })
    })
}
