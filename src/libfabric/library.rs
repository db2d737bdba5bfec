//! Loading libfabric, so that the process is left as it was.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::sync::OnceLock;
use std::{env, ptr};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::ffi::*;
use super::provider::Provider;
use crate::{Error, ErrorKind, Result};

const SONAME: &str = "libfabric.so.1";
const OLDEST_API: u32 = 1 << 16 | 11;
/// Its structs are still those of the bindings. With an older one, `efa` leaves the NIC's RDMA off.
const NEWEST_API: u32 = 1 << 16 | 18;

/// What a provider must be told. libfabric reads these once, at its first call, and has no other way.
fn variables(provider: &Provider) -> impl Iterator<Item = (&'static str, &'static str)> {
    let all = [
        // Its own registration cache, which also patches the process.
        (!provider.is_software(), "FI_MR_CACHE_MAX_COUNT", "0"),
        // Otherwise a peer that was given up for dead could still write this process's memory.
        (provider.uses_shared_memory(), "FI_SHM_DISABLE_CMA", "1"),
        // Otherwise each endpoint's completion queue has room for thousands of peers.
        (provider.is_layered(), "FI_UNIVERSE_SIZE", "64"),
        // Otherwise each endpoint posts 4,096 receives.
        (provider.is_layered(), "FI_OFI_RXM_MSG_RX_SIZE", "128"),
    ];
    let needed = all
        .into_iter()
        .filter(|&(is_needed, name, _)| is_needed && env::var_os(name).is_none());
    needed.map(|(_, name, value)| (name, value))
}

type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const fi_info,
    *mut *mut fi_info,
) -> c_int;

/// The functions that libfabric exports. The rest are reached through its objects.
pub(super) struct Libfabric {
    pub(super) api: u32,
    pub(super) getinfo: GetInfo,
    pub(super) freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub(super) dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub(super) fabric:
        unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    pub(super) strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

static LOADED: OnceLock<Result<Libfabric>> = OnceLock::new();

impl Libfabric {
    /// The copy that is already loaded, if there is one. It is never unloaded.
    pub(super) fn load(provider: &Provider) -> Result<&'static Self> {
        // Otherwise `ofi_rxm` crashes on a message that comes while an endpoint is closed. Each
        // endpoint reads this one anew, so it stays set.
        const SHARED_RECEIVES: &str = "FI_OFI_RXM_USE_SRX";
        if provider.core() == "verbs" && env::var_os(SHARED_RECEIVES).is_none() {
            // SAFETY: as in `initialise`.
            unsafe { env::set_var(SHARED_RECEIVES, "1") };
        }
        let loaded = LOADED.get_or_init(|| {
            let _handlers = SignalHandlers::save();
            let library = Self::open()?;
            library.initialise(provider);
            Ok(library)
        });
        loaded.as_ref().map_err(Error::clone)
    }

    /// For code that holds one of its objects.
    pub(super) fn loaded() -> &'static Self {
        let loaded = LOADED.get().and_then(|loaded| loaded.as_ref().ok());
        loaded.expect("an object came from it")
    }

    fn open() -> Result<Self> {
        let unusable = |why: &dyn std::fmt::Display| {
            let cause = format!("cannot load {SONAME} ({why})");
            Error::new(ErrorKind::Unavailable, libc::ENODEV, cause)
                .remedy("install libfabric 1.11 or later (on Debian, libfabric1)")
        };
        // SAFETY: its initialisers have no preconditions, and these are its headers' signatures.
        let open = || unsafe {
            let library = Library::open(Some(SONAME), RTLD_NOW | RTLD_LOCAL)?;
            let version = library.get::<unsafe extern "C" fn() -> u32>(c"fi_version")?;
            let functions = Self {
                api: version().min(NEWEST_API),
                getinfo: *library.get(c"fi_getinfo")?,
                freeinfo: *library.get(c"fi_freeinfo")?,
                dupinfo: *library.get(c"fi_dupinfo")?,
                fabric: *library.get(c"fi_fabric")?,
                strerror: *library.get(c"fi_strerror")?,
            };
            library.into_raw();
            Ok(functions)
        };
        match open() {
            Ok(library) if library.api < OLDEST_API => Err(unusable(&"it is too old")),
            opened => opened.map_err(|error: libloading::Error| {
                unusable(std::error::Error::source(&error).unwrap_or(&error))
            }),
        }
    }

    /// Makes the first call, with [`variables`] set for as long as it takes.
    fn initialise(&self, provider: &Provider) {
        /// `FI_PROV_ATTR_ONLY`: it lists the providers, and opens no device.
        const NAMES_ONLY: u64 = 1 << 54;
        let unset: Vec<_> = variables(provider).collect();
        let mut list = ptr::null_mut();
        // SAFETY: the list is ours to free. Several providers call `setenv` as they start, so a
        // program whose other threads read the environment meanwhile is at risk already.
        unsafe {
            for (name, value) in &unset {
                env::set_var(name, value);
            }
            let (node, service, hints) = (ptr::null(), ptr::null(), ptr::null());
            if (self.getinfo)(self.api, node, service, NAMES_ONLY, hints, &mut list) == 0 {
                (self.freeinfo)(list);
            }
            for (name, _) in &unset {
                env::remove_var(name);
            }
        }
    }
}

/// Puts signal handlers back when it is dropped. The PSM libraries, which Debian's libfabric links,
/// install some that end the process on Ctrl-C, and `shm` some that leave it unreachable.
pub(super) struct SignalHandlers([(c_int, MaybeUninit<libc::sigaction>); 6]);

impl SignalHandlers {
    pub(super) fn save() -> Self {
        use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM};
        let signals = [SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM];
        Self(signals.map(|signal| {
            let mut action = MaybeUninit::zeroed();
            // SAFETY: it only fills `action`.
            unsafe { libc::sigaction(signal, ptr::null(), action.as_mut_ptr()) };
            (signal, action)
        }))
    }
}

impl Drop for SignalHandlers {
    fn drop(&mut self) {
        for (signal, action) in &self.0 {
            // SAFETY: it is the action that the signal had.
            unsafe { libc::sigaction(*signal, action.as_ptr(), ptr::null_mut()) };
        }
    }
}
