//! `pinfold_memory_kind` and `pinfold_segment`.

use std::ffi::{c_char, c_int, c_void};

use super::handles::{self, Object};
use super::parse_space;
use crate::capi::boundary::{boxed, call, input, output, unbox};
use crate::capi::domain::{borrow, pinfold_domain};
use crate::rma::MemoryKind;

/// The memory of one device or host space, from which segments are made.
pub struct pinfold_memory_kind(pub(super) MemoryKind);

/// Memory that peers may read and write, once it is bound and published. It is never 0, and gives
/// -ESTALE once it is destroyed.
pub type pinfold_segment = u64;

/// Makes a kind for a space such as "host" or "cuda:0". The caller owns it until it destroys it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_memory_kind_create(
    domain: *mut pinfold_domain,
    space: *const c_char,
    kind: *mut *mut pinfold_memory_kind,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let kind = output(kind, "kind")?;
        let made = MemoryKind::new(&*borrow(domain)?, parse_space(space)?)?;
        kind.write(boxed(pinfold_memory_kind(made)));
        Ok(())
    })
}

/// Frees a kind. Its segments go on working. NULL does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_memory_kind_destroy(kind: *mut pinfold_memory_kind) {
    // SAFETY: the header's contract.
    unsafe { unbox(kind) }
}

/// Creates a segment of any length: at `addr`, or with NULL in new memory. The caller's memory must
/// be of this kind, and stay mapped and not be replaced until the segment is destroyed.
/// Peers cannot reach it before `pinfold_bind` and `pinfold_publish` or `pinfold_export`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_segment_create(
    kind: *mut pinfold_memory_kind,
    addr: *mut c_void,
    len: usize,
    segment: *mut pinfold_segment,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let (kind, segment) = (&input(kind, "kind")?.0, output(segment, "segment")?);
        let made = if addr.is_null() {
            kind.allocate(len)
        } else {
            kind.at(addr.cast(), len)
        }?;
        segment.write(handles::insert(Object::Segment(made)));
        Ok(())
    })
}

/// Gives a segment's address and length. `pinfold_slot_query` tells more.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_segment_query(
    segment: pinfold_segment,
    addr: *mut *mut c_void,
    len: *mut usize,
) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        let (addr, len) = unsafe { (output(addr, "addr")?, output(len, "len")?) };
        let object = handles::get(segment)?;
        let segment = object.segment()?;
        addr.write(segment.as_ptr().cast());
        len.write(segment.len());
        Ok(())
    })
}

/// Ends a segment's keys, unbinds it, and frees its memory if pinfold allocated that. Gives -EBUSY
/// while a transfer of this process uses it. Peers' transfers with it then give -ESTALE. On libfabric
/// it waits up to a second for those that have used it to stop.
#[unsafe(no_mangle)]
pub extern "C" fn pinfold_segment_destroy(segment: pinfold_segment) -> c_int {
    call(|| handles::remove(segment, |object| object.segment()?.check_idle()))
}
