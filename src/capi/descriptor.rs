//! `pinfold_descriptor_table`: a peer's regions, by key.

use std::ffi::{c_int, c_void};
use std::sync::RwLock;

use super::boundary::{boxed, call, input, items, output, unbox, write_bytes};
use super::preregister::pinfold_region;
use super::sized::{Growable, write_sized};
use crate::sys::sync::{read_lock, write_lock};
use crate::{Descriptor, DescriptorTable, Error};

/// The descriptors of one peer, by key. Ranks may all use the same key, so keep one per peer.
pub struct pinfold_descriptor_table(RwLock<DescriptorTable>);

/// A peer's region.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pinfold_descriptor_info {
    /// sizeof this struct, set by the caller.
    pub size: usize,
    /// Its address in the peer.
    pub addr: u64,
    /// Its length in bytes.
    pub len: u64,
    /// Bit N is set if it has keys for the peer's NIC N.
    pub nics: u64,
    /// The rights of its keys.
    pub access: u32,
    /// Zero.
    pub reserved: u32,
}

// SAFETY: it starts with its size, and holds only numbers.
unsafe impl Growable for pinfold_descriptor_info {}

/// What a work request needs to reach a peer's bytes.
#[repr(C)]
pub struct pinfold_remote_address {
    /// The remote address.
    pub addr: u64,
    /// The remote key, for the NIC that was asked for and no other.
    pub rkey: u64,
    /// How many bytes from `addr` on this key reaches: at least as many as were asked for.
    pub reach: u64,
}

/// Packs the descriptor by which peers reach a region through any of its NICs. `*len` is the room in
/// `bytes`, and becomes the descriptor's length, also when -ENOBUFS says that it does not fit. With
/// `bytes` NULL, only the length is given.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_region_pack(
    region: *const pinfold_region,
    bytes: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        write_bytes(
            &input(region, "region")?.0.descriptor()?.to_bytes(),
            bytes.cast(),
            len,
        )
    })
}

/// Makes an empty table. The caller owns `*table` until it destroys it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_descriptor_table_create(
    table: *mut *mut pinfold_descriptor_table,
) -> c_int {
    call(|| {
        Error::unless_headroom()?;
        // SAFETY: the header's contract.
        unsafe { output(table, "table") }?
            .write(boxed(pinfold_descriptor_table(RwLock::default())));
        Ok(())
    })
}

/// Frees a table. NULL does nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_descriptor_table_destroy(table: *mut pinfold_descriptor_table) {
    // SAFETY: the header's contract.
    unsafe { unbox(table) }
}

/// Unpacks a peer's descriptor into a table, and gives its key unless `key` is NULL. Gives -EBADMSG for
/// foreign, cut or damaged bytes, -EPROTONOSUPPORT for a later version, and -EEXIST if another region
/// has that key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_descriptor_insert(
    table: *mut pinfold_descriptor_table,
    bytes: *const c_void,
    len: usize,
    key: *mut u64,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let (table, descriptor) = (
            input(table, "table")?,
            Descriptor::from_bytes(items(bytes.cast(), len, "bytes")?)?,
        );
        let found = descriptor.key();
        write_lock(&table.0).insert(descriptor)?;
        if !key.is_null() {
            key.write(found);
        }
        Ok(())
    })
}

/// Forgets a peer's region. Gives -ENOENT for an unknown key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_descriptor_remove(
    table: *mut pinfold_descriptor_table,
    key: u64,
) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        let mut table = write_lock(&unsafe { input(table, "table") }?.0);
        table
            .remove(key)
            .map(drop)
            .ok_or_else(|| DescriptorTable::unknown(key))
    })
}

/// Describes a peer's region. Gives -ENOENT for an unknown key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_descriptor_query(
    table: *const pinfold_descriptor_table,
    key: u64,
    info: *mut pinfold_descriptor_info,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let table = read_lock(&input(table, "table")?.0);
        let found = table
            .get(key)
            .ok_or_else(|| DescriptorTable::unknown(key))?;
        let value = pinfold_descriptor_info {
            size: 0,
            addr: found.addr(),
            len: found.size(),
            nics: found.nics().filter_map(|nic| 1u64.checked_shl(nic)).sum(),
            access: found.access().bits(),
            reserved: 0,
        };
        write_sized(info, "info", &value)
    })
}

/// Finds `len` bytes at `offset` in the peer's region `key`, through the peer's NIC number `nic`. Gives
/// -ENOENT for an unknown key, -ENODEV for a NIC that it lacks, -ERANGE out of bounds, and -EMSGSIZE if
/// no one rkey reaches all the bytes: then ask for one byte, and cut the transfer at `reach`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_descriptor_resolve(
    table: *const pinfold_descriptor_table,
    key: u64,
    nic: u32,
    offset: u64,
    len: u64,
    remote: *mut pinfold_remote_address,
) -> c_int {
    // SAFETY: the header's contract.
    call(|| unsafe {
        let table = read_lock(&input(table, "table")?.0);
        let found = table.resolve(key, nic, offset, len)?;
        output(remote, "remote")?.write(pinfold_remote_address {
            addr: found.addr,
            rkey: found.rkey,
            reach: found.reach,
        });
        Ok(())
    })
}
