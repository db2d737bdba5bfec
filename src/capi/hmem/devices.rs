//! Kinds of memory, their drivers and their devices.

use std::ffi::{c_char, c_int};

use super::{HANDLES, not_initialised, raw_driver};
use crate::capi::boundary::{call, null, output, text};
use crate::capi::sized::{Growable, write_sized};
use crate::hmem::{self, Device, Distance, Driver, Kind};
use crate::sys::text::to_field;

/// The built-in kinds of memory. Those added from Rust are numbered from 64.
#[repr(C)]
#[allow(dead_code, reason = "it is for the header")]
pub enum pinfold_kind {
    /// Host memory.
    PINFOLD_KIND_SYSTEM = 0,
    /// NVIDIA device memory.
    PINFOLD_KIND_CUDA = 1,
    /// Level Zero device memory.
    PINFOLD_KIND_ZE = 2,
    /// AMD device memory.
    PINFOLD_KIND_HIP = 3,
}

/// What lies between a device and a NIC. Nearer is less.
#[repr(C)]
pub enum pinfold_distance {
    /// Only PCIe switches.
    PINFOLD_DISTANCE_SWITCH = 10,
    /// One host bridge.
    PINFOLD_DISTANCE_HOST_BRIDGE = 20,
    /// Two host bridges of one NUMA node.
    PINFOLD_DISTANCE_NUMA_NODE = 30,
    /// The link between NUMA nodes.
    PINFOLD_DISTANCE_MACHINE = 40,
    /// The NIC is not on the PCI bus.
    PINFOLD_DISTANCE_UNKNOWN = 100,
}

/// One device's name, place and memory.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pinfold_hmem_device {
    /// sizeof this struct.
    pub size: usize,
    /// Bytes of memory in all.
    pub capacity: u64,
    /// Bytes that no process uses, or UINT64_MAX if the driver does not tell.
    pub available: u64,
    /// Its PCI address, or the empty string.
    pub pci: [c_char; 32],
    /// The product's name.
    pub name: [c_char; 256],
}

// SAFETY: it starts with its size, and holds only numbers.
unsafe impl Growable for pinfold_hmem_device {}

/// An RDMA NIC, and how far it is from a device.
#[repr(C)]
pub struct pinfold_near_nic {
    /// Its verbs name.
    pub name: [c_char; 64],
    /// A `PINFOLD_DISTANCE_*`.
    pub distance: u32,
    /// The edges of the PCI tree between the two.
    pub hops: u32,
}

/// Loads and initialises a kind's driver, or gives -ENODEV if it is not available. Calls nest.
/// Calls that name a kind need it; those that take only addresses, and the cache, do not.
#[unsafe(no_mangle)]
pub extern "C" fn pinfold_hmem_init(kind: u32) -> c_int {
    call(|| {
        let driver = Driver::open(Kind::from_raw(kind)?)?;
        HANDLES
            .lock()
            .drivers
            .entry(driver.kind())
            .or_default()
            .push(driver);
        Ok(())
    })
}

/// Undoes one `pinfold_hmem_init`. Allocations, registrations and mappings stay valid, and the
/// driver is let go after the last of them.
#[unsafe(no_mangle)]
pub extern "C" fn pinfold_hmem_cleanup(kind: u32) -> c_int {
    call(|| {
        let kind = Kind::from_raw(kind)?;
        let driver = HANDLES.lock().drivers.get_mut(&kind).and_then(Vec::pop);
        driver.map(drop).ok_or_else(|| not_initialised(kind))
    })
}

/// Reads a device's name as people type it, such as "cuda:1" or "hip". It loads nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_hmem_parse(
    name: *const c_char,
    kind: *mut u32,
    device: *mut u32,
) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        let (name, kind, device) = unsafe {
            (
                text(name, "name")?,
                output(kind, "kind")?,
                output(device, "device")?,
            )
        };
        let parsed: Device = name.parse()?;
        kind.write(parsed.kind.to_raw());
        device.write(parsed.index);
        Ok(())
    })
}

/// Counts a kind's devices. System memory has one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_hmem_device_count(kind: u32, count: *mut u32) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        unsafe { output(count, "count") }?.write(raw_driver(kind)?.device_count()?);
        Ok(())
    })
}

/// Describes a device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_hmem_device_info(
    kind: u32,
    device: u32,
    info: *mut pinfold_hmem_device,
) -> c_int {
    call(|| {
        let found = raw_driver(kind)?.device_info(device)?;
        let found = pinfold_hmem_device {
            size: 0,
            capacity: found.capacity,
            available: found.free.unwrap_or(u64::MAX),
            pci: to_field(&found.pci.unwrap_or_default()),
            name: to_field(&found.name),
        };
        // SAFETY: the header's contract.
        unsafe { write_sized(info, "info", &found) }
    })
}

/// Lists the RDMA NICs, nearest first, for the device at a PCI address. It writes at most `room`
/// of them, and sets `count` to how many the machine has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinfold_nearest_nics(
    pci: *const c_char,
    nics: *mut pinfold_near_nic,
    room: usize,
    count: *mut usize,
) -> c_int {
    call(|| {
        // SAFETY: the header's contract.
        let (pci, count) = unsafe { (text(pci, "pci")?, output(count, "count")?) };
        if room > 0 && nics.is_null() {
            return Err(null("nics"));
        }
        let found = hmem::nearest_nics(&pci)?;
        for (index, nic) in found.iter().take(room).enumerate() {
            let distance = match nic.distance {
                Distance::Switch => pinfold_distance::PINFOLD_DISTANCE_SWITCH,
                Distance::HostBridge => pinfold_distance::PINFOLD_DISTANCE_HOST_BRIDGE,
                Distance::NumaNode => pinfold_distance::PINFOLD_DISTANCE_NUMA_NODE,
                Distance::Machine => pinfold_distance::PINFOLD_DISTANCE_MACHINE,
                Distance::Unknown => pinfold_distance::PINFOLD_DISTANCE_UNKNOWN,
            } as u32;
            let (name, hops) = (to_field(&nic.name), nic.hops);
            // SAFETY: the caller has room for it.
            unsafe {
                nics.add(index).write(pinfold_near_nic {
                    name,
                    distance,
                    hops,
                })
            };
        }
        count.write(found.len());
        Ok(())
    })
}

/// Makes the writes that a NIC has completed visible to a device's running kernels: the GPUDirect
/// write flush. -EOPNOTSUPP means that the driver has none; read a written byte back by RDMA.
#[unsafe(no_mangle)]
pub extern "C" fn pinfold_hmem_flush_writes(kind: u32, device: u32) -> c_int {
    call(|| raw_driver(kind)?.flush_writes(device))
}

#[cfg(test)]
mod tests {
    use super::{Kind, pinfold_kind::*};

    #[test]
    fn the_header_numbers_the_kinds_as_the_library_does() {
        let header = [
            PINFOLD_KIND_SYSTEM,
            PINFOLD_KIND_CUDA,
            PINFOLD_KIND_ZE,
            PINFOLD_KIND_HIP,
        ];
        let kinds = header.map(|raw| Kind::from_raw(raw as u32).unwrap());
        assert_eq!(kinds, [Kind::System, Kind::Cuda, Kind::Ze, Kind::Hip]);
    }
}
