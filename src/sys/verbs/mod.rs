//! libibverbs, loaded on first use, and RDMA netlink.

// Written by tools/bindings.
#[allow(
    dead_code,
    nonstandard_style,
    clippy::all,
    clippy::undocumented_unsafe_blocks
)]
#[path = "bindings.rs"]
pub(crate) mod ffi;
pub(crate) mod inline;
mod library;
pub(crate) mod netlink;

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

pub(crate) use library::Verbs;

/// The outcome of a verb that returns an `errno`. A few return -1 and set it, or negate it.
pub(crate) fn status(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// The outcome of a verb that returns an object, or null with `errno` set.
pub(crate) fn created<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

// What a C compiler makes of the same header.
#[cfg(target_pointer_width = "64")]
const _: () = {
    use std::mem::offset_of;

    assert!(size_of::<ffi::ibv_ah_attr>() == 32);
    assert!(size_of::<ffi::ibv_context_ops>() == 256);
    assert!(size_of::<ffi::ibv_device>() == 664);
    assert!(size_of::<ffi::ibv_device_attr>() == 232);
    assert!(size_of::<ffi::ibv_device_attr_ex>() >= 400);
    assert!(size_of::<ffi::ibv_gid_entry>() == 32);
    assert!(size_of::<ffi::ibv_mr>() == 48);
    assert!(size_of::<ffi::ibv_pd>() == 16);
    assert!(size_of::<ffi::ibv_port_attr>() >= 52);
    assert!(size_of::<ffi::ibv_qp_attr>() == 144);
    assert!(size_of::<ffi::ibv_qp_init_attr>() == 64);
    assert!(size_of::<ffi::ibv_recv_wr>() == 32);
    assert!(size_of::<ffi::ibv_send_wr>() == 128);
    assert!(size_of::<ffi::ibv_sge>() == 16);
    assert!(size_of::<ffi::ibv_wc>() == 48);
    assert!(offset_of!(ffi::ibv_context, mutex) == 280);
    assert!(
        offset_of!(ffi::verbs_context, context) - offset_of!(ffi::verbs_context, query_port) == 320
    );
};
