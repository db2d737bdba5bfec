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
use crate::sys::verbs::queue::{Local, Operation, Remote, Work};

/// `FI_ADDR_UNSPEC`.
const ANY_PEER: u64 = u64::MAX;

/// The most that `tcp` takes in one request.
pub(crate) const MOST_GATHERED: usize = 4;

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

    /// A reliable datagram endpoint, for about this many peers. It has a completion queue of its own.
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

    /// Posts up to [`MOST_GATHERED`] reads or writes as one request of this id, or one send. False if
    /// the provider has no room for it yet. On an unconnected endpoint, a write completes once it is
    /// visible.
    ///
    /// # Safety
    /// The provider may use the local bytes until the request completes or the endpoint is dropped.
    /// Their keys are this domain's. The id is not 0, and differs in its low byte from all that are out.
    pub(crate) unsafe fn post(&self, id: u64, gathered: &[Work], peer: u64) -> Result<bool> {
        let each = |at: usize| gathered[at.min(gathered.len() - 1)];
        let locals: [_; MOST_GATHERED] = std::array::from_fn(|at| parts(each(at).local));
        let near = locals.map(|(iov_base, iov_len, _)| libc::iovec { iov_base, iov_len });
        let mut keys = locals.map(|(.., key)| key);
        let far: [_; MOST_GATHERED] = std::array::from_fn(|at| match each(at).operation {
            Operation::Read(Remote { addr, rkey: key })
            | Operation::Write(Remote { addr, rkey: key }) => fi_rma_iov {
                addr,
                len: near[at].iov_len,
                key,
            },
            Operation::Send => fi_rma_iov::default(),
        });
        let message = fi_msg_rma {
            msg_iov: near.as_ptr(),
            desc: keys.as_mut_ptr(),
            iov_count: gathered.len().min(MOST_GATHERED),
            addr: peer,
            rma_iov: far.as_ptr(),
            rma_iov_count: gathered.len().min(MOST_GATHERED),
            // SAFETY: the caller's promise.
            context: unsafe { self.completions.context_of(id) },
            data: 0,
        };
        let (ep, (start, len, key)) = (self.ep.as_ptr(), locals[0]);
        let delivery = match self.peers {
            Peers::One { .. } => 0,
            Peers::Many(_) => FI_DELIVERY_COMPLETE,
        };
        // SAFETY: the caller's promise.
        posted(unsafe {
            match gathered[0].operation {
                Operation::Send => {
                    operation!((*ep).msg, send(ep, start, len, key, peer, message.context))
                }
                Operation::Read(_) => {
                    operation!((*ep).rma, readmsg(ep, &message, FI_COMPLETION.into()))
                }
                Operation::Write(_) => operation!(
                    (*ep).rma,
                    writemsg(ep, &message, (FI_COMPLETION | delivery).into())
                ),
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
