//! `pinfold_spaces`.

use std::ffi::{c_char, c_int};

use super::parse_space;
use crate::Error;
use crate::capi::boundary::{boxed, call, input, output, unbox, write_bytes};
use crate::capi::domain::{borrow, pinfold_domain};
use crate::capi::sized::{Growable, write_sized};
use crate::space::Spaces;

/// An allocator of registered memory. Spaces are named as in "host", "numa:1", "huge:2M" and "cuda:0".
pub struct pinfold_spaces(pub(super) Spaces);

/// One space's size and use, in bytes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pinfold_space_info {
    /// sizeof this struct.
    pub size: usize,
    /// All that it has.
    pub capacity: u64,
    /// What no process uses, or `UINT64_MAX` where that is not known.
    pub free: u64,
    /// What this allocator's slots take.
    pub used: u64,
    /// What this allocator's arenas take, `used` included.
    pub reserved: u64,
}

// SAFETY: it starts with its size, and holds only numbers.
unsafe impl Growable for pinfold_space_info {}

/// Makes an allocator, which the caller owns until it closes it. Add the domain's NICs first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_spaces_open(
    domain: *mut pinfold_domain,
    spaces: *mut *mut pinfold_spaces,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        Error::unless_headroom()?;
        output(spaces, "spaces")?.write(boxed(pinfold_spaces(Spaces::new(&*borrow(domain)?))));
        Ok(())
    })
}

/// Frees an allocator. Its slots go on working, and its arenas go with the last. NULL does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_spaces_close(spaces: *mut pinfold_spaces) {
    // SAFETY: the header's contract.
    unsafe { unbox(spaces) }
}

/// Writes the names of the machine's spaces as one string, with commas between. `names` and `len`
/// are as for `pinfold_rdma_devices`. It initialises the GPU drivers that are installed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_spaces_list(
    spaces: *mut pinfold_spaces,
    names: *mut c_char,
    len: *mut usize,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let found = input(spaces, "spaces")?.0.list()?;
        let found: Vec<_> = found.iter().map(|info| info.space.to_string()).collect();
        write_bytes((found.join(",") + "\0").as_bytes(), names.cast(), len)
    })
}

/// Gives a space's capacity and use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_spaces_query(
    spaces: *mut pinfold_spaces,
    space: *const c_char,
    info: *mut pinfold_space_info,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let found = input(spaces, "spaces")?.0.info(parse_space(space)?)?;
        let value = pinfold_space_info {
            size: 0,
            capacity: found.capacity,
            free: found.free.unwrap_or(u64::MAX),
            used: found.used,
            reserved: found.reserved,
        };
        write_sized(info, "info", &value)
    })
}

/// Gives back the empty arenas that were kept for the next allocation.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_spaces_trim(spaces: *mut pinfold_spaces) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe { input(spaces, "spaces") }?.0.trim())
}
