//! One registration with one NIC: through the module, by dma-buf, or by address.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;

use nix::errno::Errno;

use super::Inner;
use super::explain::stale;
use super::lease::Hold;
use super::nics::Attached;
use super::record::{Backing, Grant, Guard};
use crate::callback::call_out;
use crate::hmem::Kind;
use crate::hmem::cacheable::DeviceRange;
use crate::sys::module::RELAXED_ORDERING;
use crate::{Access, DmaBufRange, Error, ErrorKind, Keys, Registration, Request, Result};

const KERNEL_ATTEMPTS: usize = 3;

impl Inner {
    /// Registers `range` of a held region, with the region's rights.
    pub(super) fn register(&self, hold: Hold<'_>, nic: u32, range: &Range<usize>) -> Result<Grant> {
        let attached = self.nics.get(nic)?;
        let request = Request::host(
            range.start,
            range.len(),
            Access::from_bits_retain(hold.rights()),
        );
        let mut in_kernel = false;
        let registration = match hold.payload().backing() {
            None => match self.register_in_kernel(hold, attached, range)? {
                Some(registration) => {
                    in_kernel = true;
                    registration
                }
                None => self.ask_nic(attached, &request)?,
            },
            Some(Backing::Device(device)) => self.register_device(attached, device, request)?,
            Some(Backing::DmaBuf(buffer)) => {
                let dmabuf = Some(DmaBufRange {
                    fd: buffer.fd.as_fd(),
                    offset: range.start as u64,
                });
                self.ask_nic(attached, &Request { dmabuf, ..request })?
            }
        };
        attached.registrations.fetch_add(1, Relaxed);
        self.counters.registrations.fetch_add(1, Relaxed);
        self.counters
            .registered_bytes
            .fetch_add(range.len() as u64, Relaxed);
        if in_kernel {
            self.counters.kernel_registrations.fetch_add(1, Relaxed);
        }
        Ok(Grant {
            registration,
            nic,
            in_kernel,
        })
    }

    /// Undoes `register`. The module's own MRs last until their region is unpinned.
    pub(super) fn revoke(&self, grant: &Grant, range: &Range<usize>) {
        if !grant.in_kernel {
            let _ = call_out(|| {
                // SAFETY: each grant is revoked once, with the registrar that made it.
                unsafe {
                    self.nics
                        .get(grant.nic)?
                        .registrar
                        .deregister(grant.registration)
                };
                Ok(())
            });
        }
        self.counters
            .registered_bytes
            .fetch_sub(range.len() as u64, Relaxed);
    }

    fn ask_nic(&self, attached: &Attached, request: &Request<'_>) -> Result<Registration> {
        let host = request.dmabuf.is_none() && request.kind == Kind::System;
        // SAFETY: remote rights on these pages were asked for through an unsafe call.
        let register = || call_out(|| unsafe { attached.registrar.register(request) });
        self.with_room(if host { request.len } else { 0 }, register)
    }

    /// None if this is a job for `ibv_reg_mr`.
    fn register_in_kernel(
        &self,
        hold: Hold<'_>,
        attached: &Attached,
        range: &Range<usize>,
    ) -> Result<Option<Registration>> {
        let (Guard::Module, Some(module), Some(nic)) = (
            hold.payload().guard,
            self.watcher.module(),
            attached.in_kernel,
        ) else {
            return Ok(None);
        };
        let relaxed = attached
            .verbs
            .as_ref()
            .is_some_and(|pd| pd.relaxed_ordering());
        let access = hold.rights() | if relaxed { RELAXED_ORDERING } else { 0 };
        self.with_room(range.len(), || {
            let mut answers =
                (0..KERNEL_ATTEMPTS).map(|_| module.register(hold.id(), nic, range, access));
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
        &self,
        attached: &Attached,
        device: &DeviceRange,
        host: Request<'_>,
    ) -> Result<Registration> {
        let request = Request {
            kind: device.kind(),
            ..host
        };
        let by_dmabuf = device.export().and_then(|(fd, offset)| {
            let offset = offset + (request.addr - device.span().start) as u64;
            self.ask_nic(
                attached,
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
        let mut request = request;
        if attached.verbs.is_some() {
            request.access |= Access::LOCAL_WRITE;
        }
        by_dmabuf.or_else(|first| match first.kind() {
            ErrorKind::Limit => Err(first),
            _ => self.ask_nic(attached, &request).map_err(|second| {
                let both = format!(
                    "the NIC cannot reach this device memory by dma-buf ({first}), nor by address"
                );
                match second.kind() {
                    ErrorKind::Limit => second,
                    _ => second.context(both).with_kind(ErrorKind::Unavailable),
                }
            }),
        })
    }
}
