//! Host and device memory. C has only addresses, so each call finds out what it was given.

mod devices;
mod ipc;
mod memory;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use crate::hmem::{Allocation, Driver, HostRegistration, Kind, PeerMapping};
use crate::sys::fork::PerProcess;
use crate::{Error, ErrorKind, Result};

/// What C callers hold. Take a thing out before dropping it, since that calls a driver.
static HANDLES: PerProcess<Mutex<Handles>> = PerProcess::new();

#[derive(Default)]
struct Handles {
    /// One for each `pinfold_hmem_init`.
    drivers: HashMap<Kind, Vec<Driver>>,
    allocations: HashMap<usize, Allocation>,
    registrations: HashMap<(Kind, usize), Registered>,
    /// One for each `pinfold_ipc_open` that gave the address.
    mappings: BTreeMap<usize, Vec<Arc<PeerMapping>>>,
}

struct Registered(#[expect(dead_code, reason = "held for its drop")] HostRegistration<'static>);

// SAFETY: the memory is never touched through it, and any thread may unregister it.
unsafe impl Send for Registered {}

/// The open mapping that holds the whole of a range.
fn mapping_over(addr: usize, len: usize) -> Result<Arc<PeerMapping>> {
    let handles = HANDLES.lock();
    let mut below = handles
        .mappings
        .range(..=addr)
        .rev()
        .flat_map(|(_, open)| open);
    let holds = |mapping: &&Arc<PeerMapping>| {
        (addr - mapping.ptr().addr()).saturating_add(len) <= mapping.ptr().len()
    };
    below.find(holds).cloned().ok_or_else(|| {
        let cause = format!(
            "{len} bytes at {addr:#x} are in a peer's memory, but not within an open mapping"
        );
        Error::new(ErrorKind::BadMemory, libc::EFAULT, cause)
            .remedy("check the length, and that the mapping is not closed")
    })
}

fn driver(kind: Kind) -> Result<Driver> {
    let handles = HANDLES.lock();
    let driver = handles.drivers.get(&kind).and_then(|open| open.last());
    driver.cloned().ok_or_else(|| not_initialised(kind))
}

fn raw_driver(kind: u32) -> Result<Driver> {
    driver(Kind::from_raw(kind)?)
}

fn not_initialised(kind: Kind) -> Error {
    Error::invalid(format!("{kind} memory is not initialised"))
        .remedy("call pinfold_hmem_init first")
}
