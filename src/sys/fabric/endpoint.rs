//! An endpoint, connected or not, and its requests. Closing it is the only way to stop them.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use super::completions::Completions;
use super::domain::{FabricDomain, Mr};
use super::events::Events;
use super::ffi::*;
use super::info::Info;
use super::library::SignalHandlers;
use super::object::{Fid, check, failure, operation, padded};
use crate::Result;
use crate::sys::verbs::queue::{Local, Operation, Work};

/// `FI_ADDR_UNSPEC`.
const ANY_PEER: u64 = u64::MAX;

enum Peers {
    One { _events: Arc<Events> },
    Many(Fid<fid_av>),
}

pub(crate) struct Endpoint {
    ep: Fid<fid_ep>,
    peers: Peers,
    completions: Arc<Completions>,
}

impl Endpoint {
    /// One end of a connection, whose events carry `number`. `info` is a request's, for the end that
    /// accepts.
    pub(crate) fn connected(
        completions: &Arc<Completions>,
        events: &Arc<Events>,
        info: &Info,
        number: u32,
    ) -> Result<Self> {
        let _events = Arc::clone(events);
        let endpoint = Self::open(completions, info, number, Peers::One { _events })?;
        // SAFETY: the endpoint keeps the queue.
        unsafe { endpoint.ep.bind(&events.eq, 0) }?;
        endpoint.ep.enable().map(|()| endpoint)
    }

    /// A reliable datagram endpoint, for about this many peers. It has a completion queue of its own,
    /// since `ofi_rxm` leaves a shared one pointing at an endpoint that has been closed.
    pub(crate) fn unconnected(
        domain: &Arc<FabricDomain>,
        info: &Info,
        peers: usize,
    ) -> Result<Self> {
        let (completions, domain) = (&Completions::new(domain)?, domain.domain.as_ptr());
        let _handlers = (info.provider() == "shm").then(SignalHandlers::save);
        let mut attr = fi_av_attr {
            type_: info.domain().av_type,
            count: peers,
            ..Default::default()
        };
        // SAFETY: the fields are dropped in the order of endpoint, address vector and domain.
        unsafe {
            let av = Fid::<fid_av>::open("open an address vector", |out| {
                operation!(
                    (*domain).ops,
                    av_open(domain, &mut attr, out, ptr::null_mut())
                )
            })?;
            let endpoint = Self::open(completions, info, 0, Peers::Many(av))?;
            if let Peers::Many(av) = &endpoint.peers {
                endpoint.ep.bind(av, 0)?;
            }
            endpoint.ep.enable().map(|()| endpoint)
        }
    }

    fn open(
        completions: &Arc<Completions>,
        info: &Info,
        number: u32,
        peers: Peers,
    ) -> Result<Self> {
        let domain = completions.domain.domain.as_ptr();
        let context = ptr::without_provenance_mut(number as usize);
        // SAFETY: the queue keeps its domain, and its field is dropped after the endpoint's.
        unsafe {
            let ep = Fid::<fid_ep>::open("open an endpoint", |out| {
                operation!((*domain).ops, endpoint(domain, info.as_ptr(), out, context))
            })?;
            ep.bind(&completions.cq, FI_TRANSMIT | FI_RECV)?;
            Ok(Self {
                ep,
                peers,
                completions: Arc::clone(completions),
            })
        }
    }

    /// That of an unconnected endpoint is not used once the endpoint has been dropped.
    pub(crate) fn completions(&self) -> &Arc<Completions> {
        &self.completions
    }

    pub(crate) fn address(&self) -> Result<Vec<u8>> {
        // SAFETY: the table is the endpoint's.
        unsafe { self.ep.address((*self.ep.as_ptr()).cm) }
    }

    /// The number by which [`post`](Self::post) reaches an address.
    pub(crate) fn route_to(&self, address: &[u8]) -> Result<u64> {
        let Peers::Many(av) = &self.peers else {
            return Ok(ANY_PEER);
        };
        let (av, address, mut peer) = (av.as_ptr(), padded(address), ANY_PEER);
        let (bytes, none) = (address.as_ptr().cast(), ptr::null_mut());
        // SAFETY: there is one address, and room for its number.
        let added = unsafe { operation!((*av).ops, insert(av, bytes, 1, &mut peer, 0, none)) };
        let none_added = -libc::EHOSTUNREACH as isize;
        check(
            if added == 0 { none_added } else { added },
            "use the peer's address",
        )
        .map(|_| peer)
    }

    pub(crate) fn connect(&self, address: &[u8], data: &[u8]) -> Result<()> {
        let (ep, address) = (self.ep.as_ptr(), padded(address));
        let (address, start) = (address.as_ptr().cast(), data.as_ptr().cast());
        // SAFETY: both buffers are read during the call.
        let asked = unsafe { operation!((*ep).cm, connect(ep, address, start, data.len())) };
        check(asked, "connect").map(drop)
    }

    pub(crate) fn accept(&self) -> Result<()> {
        let ep = self.ep.as_ptr();
        // SAFETY: the endpoint is live.
        check(
            unsafe { operation!((*ep).cm, accept(ep, ptr::null(), 0)) },
            "accept",
        )
        .map(drop)
    }

    /// Gives a region its keys, where the domain [binds them](super::FabricDomain::binds_regions).
    ///
    /// # Safety
    /// The region is dropped before the endpoint.
    pub(crate) unsafe fn adopt(&self, region: &Mr) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { region.0.bind(&self.ep, 0) }.and_then(|()| region.0.enable())
    }

    /// False if the provider has no room for it yet. On an unconnected endpoint, a write completes
    /// once it is visible.
    ///
    /// # Safety
    /// The provider may use the local bytes until the request completes or the endpoint is dropped.
    /// Their key is this domain's. The id is not 0, and differs in its low byte from all that are out.
    pub(crate) unsafe fn post(&self, work: &Work, peer: u64) -> Result<bool> {
        let (ep, (start, len, mut key)) = (self.ep.as_ptr(), parts(work.local));
        // SAFETY: the caller's promise.
        posted(unsafe {
            let context = self.completions.context_of(work.id);
            match work.operation {
                Operation::Send => operation!((*ep).msg, send(ep, start, len, key, peer, context)),
                Operation::Read(far) => {
                    operation!(
                        (*ep).rma,
                        read(ep, start, len, key, peer, far.addr, far.rkey, context)
                    )
                }
                Operation::Write(far) => {
                    let message = fi_msg_rma {
                        msg_iov: &libc::iovec {
                            iov_base: start,
                            iov_len: len,
                        },
                        desc: &mut key,
                        iov_count: 1,
                        addr: peer,
                        rma_iov: &fi_rma_iov {
                            addr: far.addr,
                            len,
                            key: far.rkey,
                        },
                        rma_iov_count: 1,
                        context,
                        data: 0,
                    };
                    let flags = match self.peers {
                        Peers::One { .. } => FI_COMPLETION,
                        Peers::Many(_) => FI_COMPLETION | FI_DELIVERY_COMPLETE,
                    };
                    operation!((*ep).rma, writemsg(ep, &message, flags.into()))
                }
            }
        })
    }

    /// # Safety
    /// As for [`post`](Self::post).
    pub(crate) unsafe fn post_receive(&self, id: u64, local: Local) -> Result<()> {
        let (ep, (start, len, key)) = (self.ep.as_ptr(), parts(local));
        // SAFETY: the caller's promise.
        let result = unsafe {
            operation!(
                (*ep).msg,
                recv(
                    ep,
                    start,
                    len,
                    key,
                    ANY_PEER,
                    self.completions.context_of(id)
                )
            )
        };
        match posted(result)? {
            true => Ok(()),
            // There is always room, so this is how `tcp` says that the connection has ended.
            false => Err(failure(libc::ECONNRESET, "post a receive")),
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // Closing alone would not hang up a socket that a forked child still has open.
        if matches!(self.peers, Peers::One { .. }) && !self.ep.is_inherited() {
            let ep = self.ep.as_ptr();
            // SAFETY: the endpoint is live.
            let _ = unsafe { operation!((*ep).cm, shutdown(ep, 0)) };
        }
    }
}

fn parts(Local { addr, len, lkey }: Local) -> (*mut c_void, usize, *mut c_void) {
    let [start, key] = [addr, lkey as usize].map(ptr::with_exposed_provenance_mut);
    (start, len, key)
}

fn posted(result: isize) -> Result<bool> {
    match result == -libc::EAGAIN as isize {
        true => Ok(false),
        false => check(result, "post a request").map(|_| true),
    }
}
