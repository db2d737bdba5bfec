//! One registration with one NIC: through the module, by dma-buf, or by address.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;

use super::explain::stale;
use super::mr::{KeyGuard, Mr};
use super::nics::NicEntry;
use super::record::RegionRef;
use super::shortage::with_room;
use super::state::Store;
use crate::hmem::Kind;
use crate::hmem::cacheable::DeviceRange;
use crate::nic::verbs::Avoid;
use crate::sys::module::{Module, RELAXED_ORDERING};
use crate::watch::Memory;
use crate::{Access, DmaBufRange, Error, ErrorKind, Keys, Registration, Request, Result};

const KERNEL_ATTEMPTS: usize = 3;

/// Registers `range` of a leased region, with the region's rights.
pub(super) fn register(
    store: &Store,
    region: RegionRef<'_>,
    entry: &NicEntry,
    range: &Range<usize>,
) -> Result<Mr> {
    let mut access = Access::from_bits_retain(region.rights());
    let is_bindable = entry.pd().is_some_and(|pd| pd.allows_binding(access));
    access.set(Access::BINDABLE, is_bindable);
    let request = Request::host(range.start, range.len(), access);
    let (registration, in_kernel) = match store.validators().memory(&region.payload().validator) {
        Memory::Host => (ask_nic(store, entry, &request)?, false),
        // Providers bind only to their own `struct ibv_mr`. And a bound window can keep its MR from
        // being destroyed, which must never happen to one of the module's.
        Memory::Pinned(_) if is_bindable => (ask_nic(store, entry, &request)?, false),
        Memory::Pinned(module) => match register_in_kernel(store, module, region, entry, range)? {
            Some(registration) => (registration, true),
            None => (ask_nic(store, entry, &request)?, false),
        },
        Memory::Device(device) => (register_device(store, entry, device, request)?, false),
        Memory::DmaBuf(buffer) => {
            let dmabuf = Some(DmaBufRange {
                fd: buffer.fd(),
                offset: range.start as u64,
            });
            (
                ask_nic(store, entry, &Request { dmabuf, ..request })?,
                false,
            )
        }
    };
    let counters = store.counters();
    entry.count_registration();
    counters.registrations.fetch_add(1, Relaxed);
    counters
        .registered_bytes
        .fetch_add(range.len() as u64, Relaxed);
    if in_kernel {
        counters.kernel_registrations.fetch_add(1, Relaxed);
    }
    let guard = match access.intersects(Access::REMOTE) {
        true => region.payload().key_guard,
        false => KeyGuard::Never,
    };
    if let Some(pd) = entry.pd().filter(|_| guard != KeyGuard::Never) {
        pd.published_keys().note_live(range, registration.keys.rkey);
    }
    Ok(Mr {
        registration,
        nic: entry.number(),
        in_kernel,
        guard,
    })
}

fn ask_nic(store: &Store, nic: &NicEntry, request: &Request<'_>) -> Result<Registration> {
    let is_host = request.dmabuf.is_none() && request.kind == Kind::System;
    with_room(store, if is_host { request.len } else { 0 }, || {
        nic.register(request)
    })
    .or_else(|error| register_with_any_released_key(nic, request, error))
}

/// Avoiding a key takes room for another MR. Failing for want of that would fail at this address for good.
#[cold]
fn register_with_any_released_key(
    nic: &NicEntry,
    request: &Request<'_>,
    error: Error,
) -> Result<Registration> {
    let bytes = request.addr..request.addr + request.len;
    let Some(pd) = nic.pd().filter(|pd| {
        error.kind() == ErrorKind::Limit && pd.published_keys().has_released(&bytes, request.access)
    }) else {
        return Err(error);
    };
    // SAFETY: remote rights on these pages were asked for through an unsafe call.
    let Ok(registration) = (unsafe { pd.register_avoiding(request, Avoid::Published) }) else {
        return Err(error);
    };
    log::warn!(
        "a released key may reach the {} bytes at {:#x} again, since there was no room to avoid it: {error}",
        request.len,
        request.addr
    );
    Ok(registration)
}

/// None if this is a job for `ibv_reg_mr`.
fn register_in_kernel(
    store: &Store,
    module: &Module,
    region: RegionRef<'_>,
    nic: &NicEntry,
    range: &Range<usize>,
) -> Result<Option<Registration>> {
    let Some(number) = nic.in_kernel() else {
        return Ok(None);
    };
    let asked = Access::from_bits_retain(region.rights());
    let relaxed = nic.pd().is_some_and(|pd| pd.relaxes(asked));
    let access = (asked & Access::all()).bits() | if relaxed { RELAXED_ORDERING } else { 0 };
    with_room(store, range.len(), || {
        let registering = (nic.pd())
            .map(|pd| pd.published_keys().begin(range, asked, Avoid::Released))
            .transpose()?;
        // The module cannot give one MR back, as avoiding a key may need.
        if registering.as_ref().is_some_and(|it| it.must_avoid) {
            return Ok(None);
        }
        let mut answers =
            (0..KERNEL_ATTEMPTS).map(|_| module.register(region.id(), number, range, access));
        match answers.find(|answer| *answer != Err(Errno::EAGAIN)) {
            Some(Ok((lkey, rkey))) => Ok(Some(Registration::new(
                Keys {
                    lkey: lkey.into(),
                    rkey: rkey.into(),
                },
                0,
            ))),
            Some(Err(Errno::ESTALE)) => Err(stale(range)),
            Some(Err(Errno::ENOMEM)) => Err(Error::system(
                Errno::ENOMEM,
                "the module cannot register it",
            )),
            Some(Err(Errno::ENODEV)) => Err(Error::new(
                ErrorKind::Unavailable,
                libc::ENODEV,
                "the device was removed",
            )
            .remedy("use another NIC")),
            // Whatever else is wrong, `ibv_reg_mr` gets past it or names it.
            _ => Ok(None),
        }
    })
}

/// By dma-buf, else by address, for a peer-memory driver.
fn register_device(
    store: &Store,
    nic: &NicEntry,
    device: &DeviceRange,
    host: Request<'_>,
) -> Result<Registration> {
    let mut request = Request {
        kind: device.kind(),
        ..host
    };
    let by_dmabuf = device.export().and_then(|(fd, offset)| {
        let offset = offset + (request.addr - device.span().start) as u64;
        ask_nic(
            store,
            nic,
            &Request {
                dmabuf: Some(DmaBufRange {
                    fd: fd.as_fd(),
                    offset,
                }),
                ..request
            },
        )
    });
    // Up to 6.1, verbs forces its way into a mapping with no access for a read-only MR. It would
    // pin the blank pages that reserve the device's addresses, and the NIC would read zeros.
    if nic.pd().is_some() {
        request.access |= Access::LOCAL_WRITE;
    }
    by_dmabuf.or_else(|first| match first.kind() {
        ErrorKind::Limit => Err(first),
        _ => ask_nic(store, nic, &request).map_err(|second| match second.kind() {
            ErrorKind::Limit => second,
            _ => second
                .context(format_args!(
                    "the NIC cannot reach this device memory by dma-buf ({first}), nor by address"
                ))
                .with_kind(ErrorKind::Unavailable),
        }),
    })
}
