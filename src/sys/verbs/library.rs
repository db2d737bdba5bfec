//! Finding libibverbs, and the table of its functions.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::mem::{MaybeUninit, transmute};
use std::ptr::NonNull;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use pinfold::{Error, ErrorKind, Result};

use super::ffi::*;
use super::{ffi, inline};

const SONAME: &str = "libibverbs.so.1";

/// Declares the table. Each signature is checked against the generated one.
macro_rules! functions {
    (
        required { $($name:ident @ $version:literal: fn($($arg:ty),*) $(-> $ret:ty)?;)* }
        optional { $($maybe:ident @ $since:literal: fn($($input:ty),*) -> $output:ty;)* }
    ) => {
        /// The functions of one copy of libibverbs, which is never unloaded.
        #[derive(Clone, Copy)]
        pub(crate) struct Verbs {
            $(pub $name: unsafe extern "C" fn($($arg),*) $(-> $ret)?,)*
            $(pub $maybe: Option<unsafe extern "C" fn($($input),*) -> $output>,)*
        }

        $(const _: unsafe extern "C" fn($($arg),*) $(-> $ret)? = ffi::$name;)*
        $(const _: unsafe extern "C" fn($($input),*) -> $output = ffi::$maybe;)*

        impl Verbs {
            fn resolve(handle: *mut c_void) -> Result<Self> {
                Ok(Self {
                    $($name: {
                        let found = symbol(handle, concat!(stringify!($name), "\0"), $version)
                            .ok_or_else(|| Self::lacks(stringify!($name)))?;
                        // SAFETY: this version of the symbol has the header's signature.
                        unsafe {
                            transmute::<NonNull<c_void>, unsafe extern "C" fn($($arg),*) $(-> $ret)?>(found)
                        }
                    },)*
                    $($maybe: symbol(handle, concat!(stringify!($maybe), "\0"), $since).map(|found| {
                        // SAFETY: as above.
                        unsafe {
                            transmute::<NonNull<c_void>, unsafe extern "C" fn($($input),*) -> $output>(found)
                        }
                    }),)*
                })
            }
        }
    };
}

functions! {
    required {
        ibv_get_device_list @ c"IBVERBS_1.1": fn(*mut c_int) -> *mut *mut ibv_device;
        ibv_free_device_list @ c"IBVERBS_1.1": fn(*mut *mut ibv_device);
        ibv_open_device @ c"IBVERBS_1.1": fn(*mut ibv_device) -> *mut ibv_context;
        ibv_close_device @ c"IBVERBS_1.1": fn(*mut ibv_context) -> c_int;
        ibv_query_device @ c"IBVERBS_1.1": fn(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        ibv_query_port @ c"IBVERBS_1.1": fn(*mut ibv_context, u8, *mut _compat_ibv_port_attr) -> c_int;
        ibv_query_gid @ c"IBVERBS_1.1": fn(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        ibv_alloc_pd @ c"IBVERBS_1.1": fn(*mut ibv_context) -> *mut ibv_pd;
        ibv_dealloc_pd @ c"IBVERBS_1.1": fn(*mut ibv_pd) -> c_int;
        ibv_reg_mr @ c"IBVERBS_1.1": fn(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
        ibv_dereg_mr @ c"IBVERBS_1.1": fn(*mut ibv_mr) -> c_int;
        ibv_create_cq @ c"IBVERBS_1.1":
            fn(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
        ibv_destroy_cq @ c"IBVERBS_1.1": fn(*mut ibv_cq) -> c_int;
        ibv_create_comp_channel @ c"IBVERBS_1.0": fn(*mut ibv_context) -> *mut ibv_comp_channel;
        ibv_destroy_comp_channel @ c"IBVERBS_1.0": fn(*mut ibv_comp_channel) -> c_int;
        ibv_get_cq_event @ c"IBVERBS_1.1":
            fn(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        ibv_ack_cq_events @ c"IBVERBS_1.1": fn(*mut ibv_cq, c_uint);
        ibv_create_qp @ c"IBVERBS_1.1": fn(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        ibv_modify_qp @ c"IBVERBS_1.1": fn(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        ibv_destroy_qp @ c"IBVERBS_1.1": fn(*mut ibv_qp) -> c_int;
        ibv_create_ah @ c"IBVERBS_1.1": fn(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        ibv_destroy_ah @ c"IBVERBS_1.1": fn(*mut ibv_ah) -> c_int;
        ibv_wc_status_str @ c"IBVERBS_1.1": fn(ibv_wc_status) -> *const c_char;
    }
    optional {
        ibv_query_pkey @ c"IBVERBS_1.1": fn(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        ibv_reg_mr_iova2 @ c"IBVERBS_1.8":
            fn(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
        ibv_get_device_index @ c"IBVERBS_1.9": fn(*mut ibv_device) -> c_int;
        _ibv_query_gid_ex @ c"IBVERBS_1.11":
            fn(*mut ibv_context, u32, u32, *mut ibv_gid_entry, u32, usize) -> c_int;
        ibv_reg_dmabuf_mr @ c"IBVERBS_1.12":
            fn(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
    }
}

impl Verbs {
    /// The system's libibverbs: the copy that is already loaded, if there is one.
    pub(crate) fn system() -> Result<Self> {
        // SAFETY: libibverbs' initialisers have no preconditions.
        let library = unsafe { Library::open(Some(SONAME), RTLD_NOW | RTLD_LOCAL) };
        Self::of(library.map_err(|error| {
            let reason = std::error::Error::source(&error).unwrap_or(&error);
            let cause = format!("cannot load {SONAME} ({reason})");
            Error::new(ErrorKind::Unavailable, libc::ENODEV, cause)
                .remedy("install rdma-core (on Debian, libibverbs1 and ibverbs-providers)")
        })?)
    }

    /// The copy that opened `context`. Python wheels, for one, bring their own under another
    /// name, and copies do not agree on their private structures.
    ///
    /// # Safety
    /// `context` is an open verbs context.
    pub(crate) unsafe fn serving(context: *mut ibv_context) -> Result<Self> {
        // This operation is the library's own code, where the others are the provider's.
        // SAFETY: the caller's promise.
        let Some(code) = (unsafe { inline::extended!(context, query_port) }) else {
            return Self::system();
        };
        let mut found = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: `dladdr` fills `found` when it succeeds, and with NOLOAD no code is run.
        let library = unsafe {
            (libc::dladdr(code as *const c_void, found.as_mut_ptr()) != 0)
                .then(|| libc::dlopen(found.assume_init().dli_fname, RTLD_NOW | libc::RTLD_NOLOAD))
                .filter(|handle| !handle.is_null())
                .map(|handle| Library::from_raw(handle))
        };
        Self::of(library.ok_or_else(|| {
            let cause = "the protection domain does not come from a shared libibverbs";
            Error::new(ErrorKind::Unavailable, libc::EOPNOTSUPP, cause)
                .remedy("link libibverbs dynamically, or add the NIC as a registrar of your own")
        })?)
    }

    /// Leaks the handle, so that the functions stay loaded.
    fn of(library: Library) -> Result<Self> {
        Self::resolve(library.into_raw())
    }

    /// The error for a function that this copy is too old to have.
    pub(crate) fn lacks(function: &str) -> Error {
        let cause = format!("this libibverbs has no {function}");
        Error::new(ErrorKind::Unavailable, libc::EOPNOTSUPP, cause)
            .remedy("install rdma-core 34 or later")
    }
}

/// Many verbs exist in two versions with different structures, so the version is named.
fn symbol(handle: *mut c_void, name: &str, version: &CStr) -> Option<NonNull<c_void>> {
    let name = CStr::from_bytes_with_nul(name.as_bytes()).ok()?.as_ptr();
    #[cfg(target_env = "gnu")]
    // SAFETY: the handle is never closed, and both strings end in NUL.
    let found = unsafe { libc::dlvsym(handle, name, version.as_ptr()) };
    // Other C libraries only know the default version, which today is the one named.
    #[cfg(not(target_env = "gnu"))]
    // SAFETY: as above.
    let (found, _) = (unsafe { libc::dlsym(handle, name) }, version);
    NonNull::new(found)
}
