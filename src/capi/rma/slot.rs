//! `pinfold_slot`.

use std::ffi::{c_char, c_int, c_void};

use super::handles::{self, Object};
use super::parse_space;
use super::space::pinfold_spaces;
use crate::capi::boundary::{call, input, output};
use crate::capi::lease::pinfold_keys;
use crate::capi::sized::{Growable, write_sized};
use crate::sys::text::to_field;
use crate::{Access, Error, Nic};

/// Some registered memory. It is never 0, and gives -ESTALE once it is gone.
pub type pinfold_slot = u64;

/// What a slot or a segment is.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pinfold_slot_info {
    /// sizeof this struct.
    pub size: usize,
    /// Its first byte.
    pub addr: *mut c_void,
    /// Its length in bytes.
    pub len: usize,
    /// The rights of its keys.
    pub access: u32,
    /// 1 if pinfold allocated its memory.
    pub owned: u16,
    /// 0 if the NICs cannot reach it, so that puts and gets copy it.
    pub registered: u16,
    /// The name of its space.
    pub space: [c_char; 64],
}

// SAFETY: it starts with its size, and holds only numbers and a raw pointer.
unsafe impl Growable for pinfold_slot_info {}

/// Allocates a slot, whose contents are not defined. Unless `addr` is NULL, it gets the first byte.
/// `PINFOLD_LOCAL_WRITE` is always added. Slots of one space with the same rights share a key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_slot_allocate(
    spaces: *mut pinfold_spaces,
    space: *const c_char,
    len: usize,
    access: u32,
    slot: *mut pinfold_slot,
    addr: *mut *mut c_void,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let (spaces, slot) = (&input(spaces, "spaces")?.0, output(slot, "slot")?);
        let made = spaces.allocate(parse_space(space)?, len, Access::from_bits_retain(access))?;
        let start = made.as_ptr();
        slot.write(handles::insert(Object::Slot(made)));
        output(addr, "addr")
            .into_iter()
            .for_each(|addr| _ = addr.write(start.cast()));
        Ok(())
    })
}

/// Registers the caller's host or device memory, which must stay mapped and not be replaced until
/// it is deregistered. Remote rights reach these bytes and no others, and end with the slot.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_slot_register(
    spaces: *mut pinfold_spaces,
    addr: *const c_void,
    len: usize,
    access: u32,
    slot: *mut pinfold_slot,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let (spaces, slot) = (&input(spaces, "spaces")?.0, output(slot, "slot")?);
        let made = spaces.register(addr.cast(), len, Access::from_bits_retain(access))?;
        slot.write(handles::insert(Object::Slot(made)));
        Ok(())
    })
}

/// Describes a slot or a segment.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_slot_query(
    slot: pinfold_slot,
    info: *mut pinfold_slot_info,
) -> c_int {
    call(|| {
        let object = handles::get(slot)?;
        let slot = object.slot();
        let value = pinfold_slot_info {
            size: 0,
            addr: slot.as_ptr().cast(),
            len: slot.len(),
            access: slot.access().bits(),
            owned: slot.is_owned().into(),
            registered: slot.is_registered().into(),
            space: to_field(&slot.space().to_string()),
        };
        // SAFETY: the header's contract.
        unsafe { write_sized(info, "info", &value) }
    })
}

/// Gives a NIC's keys for a slot or a segment. They work while it lives.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_slot_keys(
    slot: pinfold_slot,
    nic: u32,
    keys: *mut pinfold_keys,
) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        let keys = unsafe { output(keys, "keys") }?;
        keys.write(handles::get(slot)?.slot().keys(Nic::new(nic))?.into());
        Ok(())
    })
}

/// Sets `len` bytes at `offset` in a slot or a segment, on the host or a device.
#[unsafe(no_mangle)]
pub extern "C" fn pinfold_slot_memset(
    slot: pinfold_slot,
    offset: usize,
    byte: c_int,
    len: usize,
) -> c_int {
    call(|| {
        let slot = handles::share(slot)?;
        slot.memset(offset..offset.saturating_add(len), byte as u8)
    })
}

fn release(slot: pinfold_slot, freeing: bool) -> crate::Result<()> {
    handles::remove(slot, |object| match object {
        Object::Slot(slot) => slot.check_release(freeing, 1),
        Object::Segment(_) => {
            Err(Error::invalid("that is a segment").remedy("use pinfold_segment_destroy"))
        }
    })
}

/// Frees an allocated slot. Gives -EPERM for a registered one, and -EBUSY while a transfer uses it.
#[unsafe(no_mangle)]
pub extern "C" fn pinfold_slot_free(slot: pinfold_slot) -> c_int {
    call(|| release(slot, true))
}

/// Ends a registered slot. Gives -EPERM for an allocated one, and -EBUSY while a transfer uses it.
#[unsafe(no_mangle)]
pub extern "C" fn pinfold_slot_deregister(slot: pinfold_slot) -> c_int {
    call(|| release(slot, false))
}
