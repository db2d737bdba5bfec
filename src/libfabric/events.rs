//! Listening for connections, and hearing what becomes of them.

use std::os::fd::RawFd;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::domain::FabricDomain;
use super::ffi::*;
use super::info::Info;
use super::object::{Fid, check, failure, operation};
use super::socket::harden_listener;
use crate::{Error, Result};

/// The most that any provider sends with a request to connect.
const LONGEST_DATA: usize = 256;

/// Endpoints go by the number that each was opened with.
pub(crate) enum ConnectionEvent {
    Request(ConnectionRequest),
    Connected(u32),
    /// With what the peer gave as its reason, if it refused.
    Ended(u32, Error, Vec<u8>),
}

/// It is answered by [`Endpoint::connected`](super::Endpoint::connected), or by [`Listener::reject`].
pub(crate) struct ConnectionRequest {
    pub(crate) info: Info,
    pub(crate) data: Vec<u8>,
}

pub(crate) struct Events {
    pub(super) eq: Fid<fid_eq>,
    fd: Option<RawFd>,
    domain: Arc<FabricDomain>,
}

impl Events {
    pub(crate) fn new(domain: &Arc<FabricDomain>) -> Result<Arc<Self>> {
        let fabric = domain.fabric.as_ptr();
        let mut attr = fi_eq_attr {
            wait_obj: FI_WAIT_FD,
            ..Default::default()
        };
        // SAFETY: the queue's field is dropped before the domain's.
        let eq = unsafe {
            Fid::<fid_eq>::open("open an event queue", |out| {
                operation!(
                    (*fabric).ops,
                    eq_open(fabric, &mut attr, out, ptr::null_mut())
                )
            })
        }?;
        Ok(Arc::new(Self {
            fd: eq.wait_fd(),
            eq,
            domain: Arc::clone(domain),
        }))
    }

    pub(crate) fn fd(&self) -> Option<RawFd> {
        self.fd
    }

    pub(crate) fn may_sleep(&self) -> bool {
        self.domain.may_sleep_on(&self.eq)
    }

    /// # Safety
    /// No endpoint of this queue that has begun to connect or accept is dropped meanwhile.
    pub(crate) unsafe fn next(&self) -> Result<Option<ConnectionEvent>> {
        #[repr(C)]
        struct WithData(fi_eq_cm_entry, [u8; LONGEST_DATA]);
        let (eq, mut kind) = (self.eq.as_ptr(), 0);
        let mut entry = WithData(fi_eq_cm_entry::default(), [0; LONGEST_DATA]);
        let number = |endpoint: fid_t| {
            // SAFETY: closing an endpoint takes its events out of the queue, so one that is named is live.
            unsafe { endpoint.as_ref() }.map_or(0, |fid| fid.context.addr())
        };
        let (room, len) = ((&raw mut entry).cast(), size_of::<WithData>());
        // SAFETY: the queue is live, and is told how much room there is.
        let len = match unsafe { operation!((*eq).ops, read(eq, &mut kind, room, len, 0)) } {
            empty if empty == -libc::EAGAIN as isize => return Ok(None),
            failed if failed == -(FI_EAVAIL as isize) => {
                let mut data = vec![0; LONGEST_DATA];
                let mut entry = fi_eq_err_entry {
                    err_data: data.as_mut_ptr().cast(),
                    err_data_size: data.len(),
                    ..Default::default()
                };
                // SAFETY: as above.
                let read = unsafe { operation!((*eq).ops, readerr(eq, &mut entry, 0)) };
                check(read, "read an event")?;
                data.truncate(entry.err_data_size);
                let (endpoint, error) = (number(entry.fid), failure(entry.err.abs(), "connect"));
                return Ok(Some(ConnectionEvent::Ended(endpoint as u32, error, data)));
            }
            len => check(len, "read an event")?,
        };
        let WithData(entry, data) = entry;
        Ok(Some(match (kind, NonNull::new(entry.info)) {
            (FI_CONNREQ, Some(info)) => ConnectionEvent::Request(ConnectionRequest {
                // SAFETY: a request's info is its reader's.
                info: unsafe { Info::from_raw(info) },
                data: data[..len.saturating_sub(size_of_val(&entry))].to_vec(),
            }),
            (FI_CONNECTED, _) => ConnectionEvent::Connected(number(entry.fid) as u32),
            _ => {
                let error = failure(libc::ECONNRESET, "go on, since the peer has hung up");
                ConnectionEvent::Ended(number(entry.fid) as u32, error, Vec::new())
            }
        }))
    }
}

/// A passive endpoint.
pub(crate) struct Listener {
    pep: Fid<fid_pep>,
    _events: Arc<Events>,
}

impl Listener {
    /// Listens on the source address of `info`.
    pub(crate) fn new(events: &Arc<Events>, info: &Info) -> Result<Self> {
        let fabric = events.domain.fabric.as_ptr();
        // SAFETY: the endpoint's field is dropped before the queue's.
        unsafe {
            let pep = Fid::<fid_pep>::open("listen", |out| {
                operation!(
                    (*fabric).ops,
                    passive_ep(fabric, info.as_ptr(), out, ptr::null_mut())
                )
            })?;
            pep.bind(&events.eq, 0)?;
            check(
                operation!((*pep.as_ptr()).cm, listen(pep.as_ptr())),
                "listen",
            )?;
            if let Some(address) = Info::parse_address(&pep.address((*pep.as_ptr()).cm)?) {
                harden_listener(address);
            }
            Ok(Self {
                pep,
                _events: Arc::clone(events),
            })
        }
    }

    pub(crate) fn address(&self) -> Result<Vec<u8>> {
        // SAFETY: the table is the endpoint's.
        unsafe { self.pep.address((*self.pep.as_ptr()).cm) }
    }

    /// # Safety
    /// The request came to this listener, and has not been accepted.
    pub(crate) unsafe fn reject(&self, request: ConnectionRequest, reason: &[u8]) {
        let (pep, handle) = (self.pep.as_ptr(), request.info.get().handle);
        // SAFETY: the caller's promise.
        let _ = unsafe {
            operation!(
                (*pep).cm,
                reject(pep, handle, reason.as_ptr().cast(), reason.len())
            )
        };
    }
}
