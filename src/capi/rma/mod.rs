//! Spaces, slots, segments, and put and get.

mod handles;
mod started;

// In the header's order.
mod space;

mod slot;

mod segment;
mod team;

mod publish;

mod peer;
mod transfer;

mod notice;

mod atomic;
mod datagram;
mod tcp;

mod pmix;

use std::ffi::c_char;

use super::boundary::text;
use crate::Result;
use crate::space::Space;

/// # Safety
/// `name` is null or a C string.
unsafe fn parse_space(name: *const c_char) -> Result<Space> {
    // SAFETY: the caller's promise.
    unsafe { text(name, "space") }?.parse()
}
